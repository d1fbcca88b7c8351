"""Steps many envs so that no Python code runs for each env but the env's own.

The envs are called by a chain of iterators that are written in C, and the results are checked as arrays. Only
a batch that fails this is read env by env, to name the fault. A mask takes one call of Python for each env.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import tee
from operator import attrgetter, call, itemgetter
from typing import Any

import numpy as np

from harness.envs.checks import masks
from harness.envs.checks.checked import FLOAT32_MAX, CheckedEnv, checked_reward, explained
from harness.envs.outcomes import Outcome, Outcomes
from harness.envs.spec import MASK
from harness.util import streams
from harness.util.streams import Streams

_MASKS = attrgetter("masks")
_STEP = attrgetter("env.step")
_TAKE = attrgetter("meter.take")


class Stepping:
    """One step of many envs. A row is an env's index among them."""

    def __init__(
        self,
        envs: list[CheckedEnv],
        env_streams: list[Streams] | None,
        fail: Callable[[int, Exception], Outcome],
    ) -> None:
        """Takes each env's random streams, which presets do not have.

        `fail` is given a row and its error. It raises, or returns an outcome that stands in.
        """
        self._envs = envs
        self._streams = env_streams
        self._fail = fail
        self._masks: list[Any] = list(map(_MASKS, envs)) if envs[0].masks else []
        self._results: list[Any] = []  # what each env's step() returned
        self._taken: list[Any] = []  # for each env: None, then copies of its parts, its mask and its info
        self._failed: dict[int, Outcome] = {}

    def run(self, actions: np.ndarray) -> Outcomes:
        if self._masks:
            actions = masks.allowed_in_each(self._masks, actions)
        env_actions = self._envs[0].actions.write_each(actions)
        count = len(env_actions)
        while len(self._taken) < count:
            had_torch = "torch" in sys.modules  # Its import ends the streams' turns early.
            try:
                self._taken.extend(self._calls(len(self._taken), env_actions))
                if len(self._taken) < count and had_torch == ("torch" in sys.modules):
                    raise RuntimeError("the env's step() raised StopIteration")
            except Exception as error:
                self._note_failure(len(self._taken), error)
        outcomes = None if self._failed else self._together()
        if outcomes is None:
            return Outcomes.of([self._alone(row) for row in range(count)])
        if self._envs[0].meter:
            outcomes = outcomes._replace(own_rewards=self._own_rewards())
        if self._envs[0].has_carry:
            self._add_carries(outcomes)
        return outcomes

    def _calls(self, row: int, actions: list[Any]) -> Iterator[Any]:
        """Returns an iterator that steps each env from this row on, and yields its entry of `_taken`.

        Copies of an env may share a buffer, so what each returns is copied before the next is called.
        """
        paths = self._envs[0].observations.paths
        has_info = bool(self._envs[0].infos)
        results = map(call, map(_STEP, self._envs[row:]), actions[row:])
        # One branch keeps the whole results, one picks each part of the observation, the mask and the info.
        whole, *branches = tee(results, 1 + len(paths) + bool(self._masks) + has_info)
        columns: list[Iterator[Any]] = [map(self._results.append, whole)]
        for path, branch in zip(paths, branches, strict=False):
            for key in (0, *path):
                branch = map(itemgetter(key), branch)
            if self._streams:  # A preset's envs share no buffer.
                branch = map(np.array, branch)
            columns.append(branch)
        if self._masks:
            columns.append(map(masks.MaskReader.take, self._masks[row:], branches[len(paths)]))
        if has_info:
            columns.append(map(dict, map(itemgetter(4), branches[-1])))
        calls = zip(*columns, strict=False)
        return streams.in_turns(self._streams[row:], calls) if self._streams else calls

    def _note_failure(self, row: int, error: Exception) -> None:
        if len(self._results) > row:  # The env returned, and the reader can say what is wrong with that.
            try:
                self._envs[row].outcome(self._results.pop())
            except Exception as fault:
                error = fault
        self._failed[row] = self._fail(row, explained(error))
        self._results.append(None)
        self._taken.append(None)

    def _together(self) -> Outcomes | None:
        """Checks all rows at once. Returns None if any is bad."""
        env = self._envs[0]
        count = len(self._envs)
        try:
            _, *parts = zip(*self._taken, strict=True)
            _, rewards, terminated, truncated, _ = zip(*self._results, strict=True)
            numbers = env.infos.read_each(parts.pop()) if env.infos else {}
            taken_masks = parts.pop() if self._masks else ()
            outcomes = Outcomes(
                env.observations.check(parts, (count,)),
                np.array(rewards, float).reshape(count),
                np.fromiter(map(bool, terminated), bool, count),
                np.fromiter(map(bool, truncated), bool, count),
                numbers,
                {},
                {},
            )
            if self._masks:
                is_over = outcomes.terminated | outcomes.truncated
                outcomes.observations[MASK] = masks.accept_each(self._masks, taken_masks, is_over)
        except MemoryError:
            raise
        except Exception:
            return None
        return outcomes if np.abs(outcomes.rewards).max() <= FLOAT32_MAX else None

    def _own_rewards(self) -> np.ndarray:
        totals = map(call, map(_TAKE, self._envs))
        return np.array(list(map(checked_reward, totals)))

    def _add_carries(self, outcomes: Outcomes) -> None:
        for row in np.flatnonzero(outcomes.terminated | outcomes.truncated).tolist():
            if self._streams:
                self._streams[row].enter()
            try:
                outcomes.carries[row] = self._envs[row].end_episode()
            except Exception as error:
                outcomes.failures[row] = str(self._fail(row, error).failure)
                for _, given in outcomes.numbers.values():
                    given[row] = False

    def _alone(self, row: int) -> Outcome:
        """Checks one row by itself, so that a fault is named."""
        if row in self._failed:
            return self._failed[row]
        env = self._envs[row]
        result = self._results[row]
        _, *parts = self._taken[row]
        if self._streams:
            self._streams[row].enter()
        try:
            if env.infos:
                result = (*result[:4], parts.pop(), *result[5:])
            return env.outcome(result, parts)
        except Exception as error:
            return self._fail(row, error)
