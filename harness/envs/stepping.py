"""One step of many envs, in which no Python code runs for each env but the env's own.

The envs are called by a chain of iterators that are written in C, and the results are checked as arrays. Only
a batch that fails this is read env by env, to name the fault.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import tee
from operator import attrgetter, call, itemgetter
from typing import Any

import numpy as np

from harness.envs.checks.checked import FLOAT32_MAX, CheckedEnv, checked_reward, explained
from harness.envs.outcomes import Outcome, Outcomes
from harness.util import streams
from harness.util.streams import Streams

_STEP = attrgetter("env.step")
_TAKE = attrgetter("meter.take")


class Stepping:
    def __init__(
        self, envs: list[CheckedEnv], sets: list[Streams] | None, fail: Callable[[int, Exception], Outcome]
    ) -> None:
        """Presets have no `sets` of streams. `fail` is given a row and its error, and raises or stands in."""
        self._envs, self._sets, self._fail = envs, sets, fail
        self._results: list[Any] = []
        self._taken: list[Any] = []  # for each env: None, its observation's parts, and its info
        self._failed: dict[int, Outcome] = {}

    def run(self, actions: np.ndarray) -> Outcomes:
        own = self._envs[0].actions.write_each(actions)
        while (row := len(self._taken)) < len(own):
            had_torch = "torch" in sys.modules  # Its import ends the streams' turns early.
            try:
                self._taken.extend(self._calls(row, own))
                if len(self._taken) < len(own) and had_torch == ("torch" in sys.modules):
                    raise RuntimeError("the env's step() raised StopIteration")
            except Exception as error:
                self._note_failure(len(self._taken), error)
        if self._failed or not (outcomes := self._together()):
            return Outcomes.of([self._alone(row) for row in range(len(own))])
        if self._envs[0].meter:
            outcomes = outcomes._replace(own_rewards=self._own_rewards())
        if self._envs[0].has_carry:
            self._add_carries(outcomes)
        return outcomes

    def _calls(self, row: int, actions: list[Any]) -> Iterator[Any]:
        """Copies of an env may share a buffer, so what each returns is copied before the next is called."""
        paths, sets = self._envs[0].observations.paths, self._sets
        has_info = bool(self._envs[0].infos)
        results = map(call, map(_STEP, self._envs[row:]), actions[row:])
        first, *branches = tee(results, 1 + len(paths) + has_info)
        columns: list[Iterator[Any]] = [map(self._results.append, first)]
        for path, branch in zip(paths, branches, strict=False):
            for key in (0, *path):
                branch = map(itemgetter(key), branch)
            columns.append(map(np.array, branch) if sets else branch)
        if has_info:
            columns.append(map(dict, map(itemgetter(4), branches[-1])))
        calls = zip(*columns, strict=False)
        return streams.in_turns(sets[row:], calls) if sets else calls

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
        env, count = self._envs[0], len(self._envs)
        try:
            _, *parts = zip(*self._taken, strict=True)
            _, rewards, terminated, truncated, _ = zip(*self._results, strict=True)
            numbers = env.infos.read_each(parts.pop()) if env.infos else {}
            outcomes = Outcomes(
                env.observations.check(parts, (count,)),
                np.array(rewards, float).reshape(count),
                np.fromiter(map(bool, terminated), bool, count),
                np.fromiter(map(bool, truncated), bool, count),
                numbers,
                {},
                {},
            )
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
            if self._sets:
                self._sets[row].enter()
            try:
                outcomes.carries[row] = self._envs[row].end_episode()
            except Exception as error:
                outcomes.failures[row] = str(self._fail(row, error).failure)
                for _, given in outcomes.numbers.values():
                    given[row] = False

    def _alone(self, row: int) -> Outcome:
        if row in self._failed:
            return self._failed[row]
        env, result, (_, *parts) = self._envs[row], self._results[row], self._taken[row]
        if self._sets:
            self._sets[row].enter()
        try:
            return env.outcome((*result[:4], parts.pop(), *result[5:]) if env.infos else result, parts)
        except Exception as error:
            return self._fail(row, error)
