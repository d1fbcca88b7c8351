"""The episodes under way, as the seeds and actions that rebuild them, and the frames that an agent sees."""

from collections import deque
from dataclasses import dataclass
from itertools import compress, count, repeat
from operator import add, lt
from typing import Any

import numpy as np

from harness.envs.outcomes import Outcomes, digest, first_digests, rows_of
from harness.envs.spec import Spec
from harness.replay.observations import Observation
from harness.util.trees import State

DROP_EVERY_STEPS = 256


@dataclass(frozen=True)
class EndedEpisode:
    env: int
    total_reward: float
    length: int


class Episodes:
    """Each list has an entry for each env."""

    def __init__(self, envs: int, max_rebuild_steps: int) -> None:
        self.carries: list[Any] = [None] * envs  # the env's own lasting state, as it was before the reset
        self.seeds: list[int | None] = [None] * envs  # None until the reset has been done
        self.numbers = [0] * envs  # in the order that episodes began, from 1
        self.digests, self._returns = [0] * envs, [0.0] * envs
        self.waiting = set(range(envs))  # for a reset
        self._steps, self._starts = 0, [0] * envs
        self._actions = [bytearray() for _ in range(envs)]
        # A script's calls of an env in its episode, each with the number of steps before it.
        self.calls: dict[int, list[tuple[int, bytes]]] = {}
        self._limit, self._too_long = max_rebuild_steps, set[int]()

    def length(self, env: int) -> int:
        return self._steps - self._starts[env]

    def actions(self, env: int) -> bytes | None:
        """None once the episode is too long to rebuild."""
        is_kept = env not in self._too_long and env not in self.waiting and self.length(env) <= self._limit
        return bytes(self._actions[env]) if is_kept else None

    def begin(self, envs: list[int], first_number: int, seeds: list[int], observations: Observation) -> None:
        for env, number, seed, first in zip(envs, count(first_number), seeds, first_digests(observations)):
            self.numbers[env], self.seeds[env], self.digests[env] = number, seed, first
        self.waiting.difference_update(envs)

    def advance(self, actions: np.ndarray, outcomes: Outcomes) -> None:
        self._steps += 1
        if len(actions) == 1:  # The same, in a third of the time.
            reward = outcomes.rewards.item()
            self._returns[0] += reward if outcomes.own_rewards is None else outcomes.own_rewards.item()
            flags = outcomes.terminated.item(), outcomes.truncated.item()
            self.digests[0] = digest(outcomes.observations, reward, *flags, self.digests[0])
            self._actions[0] += actions.tobytes()
        else:
            self._returns = list(map(add, self._returns, outcomes.scores.tolist()))
            self.digests = outcomes.digests(self.digests)
            deque(map(bytearray.extend, self._actions, rows_of(actions)), 0)
        if not self._steps % DROP_EVERY_STEPS:
            self._too_long.update(compress(count(), map(lt, self._starts, repeat(self._steps - self._limit))))
            deque(map(bytearray.clear, map(self._actions.__getitem__, self._too_long)), 0)

    def end(self, env: int, carry: Any) -> EndedEpisode:
        ended = EndedEpisode(env, self._returns[env], self._steps - self._starts[env])
        self.carries[env], self.seeds[env], self.numbers[env], self.digests[env] = carry, None, 0, 0
        self._returns[env], self._starts[env] = 0.0, self._steps
        self._actions[env].clear()
        self._too_long.discard(env)
        self.calls.pop(env, None)
        self.waiting.add(env)
        return ended

    def note_call(self, env: int, call: bytes) -> None:
        if self.length(env) <= self._limit:
            self.calls.setdefault(env, []).append((self.length(env), call))

    def digests_under_way(self) -> list[int]:
        """An episode counts from its first step."""
        return list(compress(self.digests, map(lt, self._starts, repeat(self._steps))))

    def save(self) -> list[State]:
        return [
            {
                "carry": self.carries[env],
                "seed": seed,
                "actions": self.actions(env),
                "length": self.length(env),
                "total_reward": self._returns[env],
                "digest": self.digests[env],
                "number": self.numbers[env],
                "calls": self.calls.get(env, []),
            }
            for env, seed in enumerate(self.seeds)
        ]

    def load(self, states: list[State]) -> None:
        for env, state in enumerate(states):
            self.carries[env], self.seeds[env] = state["carry"], state["seed"]
            self.numbers[env], self.digests[env] = state.get("number", 0), state["digest"]
            self._returns[env], self._starts[env] = state["total_reward"], self._steps - state["length"]
            self._actions[env] = bytearray(state["actions"] or b"")
            if calls := state.get("calls"):
                self.calls[env] = calls
        self.waiting = {env for env, seed in enumerate(self.seeds) if seed is None}
        self._too_long = {env for env, state in enumerate(states) if state["actions"] is None} - self.waiting


class Stacks:
    """Each env's newest frames, oldest first. An episode's first frame stands in for those before it."""

    def __init__(self, spec: Spec, envs: int, depth: int) -> None:
        parts = spec.observation.items()
        self.observations = {name: np.zeros((envs, depth, *part.shape), part.dtype) for name, part in parts}

    def detach(self) -> None:
        """Goes on in a copy, so that what was handed out stays as it is."""
        self.observations = {name: stacks.copy() for name, stacks in self.observations.items()}

    def push_all(self, observations: Observation) -> Observation:
        """Takes a row for each env, and may keep it. Returns the stacks as they were."""
        before, self.observations = self.observations, {}
        for name, stacks in before.items():
            newest = observations[name][:, None]
            self.observations[name] = (
                np.concatenate([stacks[:, 1:], newest], 1) if stacks.shape[1] > 1 else newest
            )
        return before

    def begin(self, envs: np.ndarray, observations: Observation) -> None:
        for name, stacks in self.observations.items():
            stacks[envs] = observations[name][:, None]

    def push(self, envs: np.ndarray, observations: Observation) -> None:
        for name, stacks in self.observations.items():
            if stacks.shape[1] > 1:
                stacks[envs, :-1] = stacks[envs, 1:]
            stacks[envs, -1] = observations[name]
