"""Keeps the episodes under way, as the seeds and actions that rebuild them, and the agent's frame stacks."""

from collections import deque
from dataclasses import dataclass
from functools import reduce
from itertools import compress, count, repeat
from operator import add, lt
from typing import Any

import numpy as np

from harness.envs.outcomes import Outcome, Outcomes, Stretch, digest, first_digests, rows_of, stretch_digest
from harness.envs.saved_states import SavedState
from harness.envs.spec import Spec
from harness.replay.observations import Observation
from harness.util.trees import State

DROP_EVERY_STEPS = 256  # how often the actions of episodes that are too long to rebuild are dropped


@dataclass(frozen=True)
class EndedEpisode:
    """An episode that has ended: the index of its env, its return, and its number of steps."""

    env: int
    total_reward: float
    length: int


class Episodes:
    """The episode under way in each env. Each list has an entry for each env."""

    def __init__(self, envs: int, max_rebuild_steps: int) -> None:
        self.carries: list[Any] = [None] * envs  # the env's own lasting state, as it was before the reset
        self.seeds: list[int | None] = [None] * envs  # None until the reset has been done
        self.numbers = [0] * envs  # in the order that episodes began, from 1
        self.digests = [0] * envs
        self._returns = [0.0] * envs
        self.waiting = set(range(envs))  # for a reset
        self.steps = 0  # that every env has taken
        self._starts = [0] * envs  # the step at which each episode began
        # Of a long episode: the saved state from which it is rebuilt, and a later one that awaits its check.
        self.bases: dict[int, SavedState] = {}
        self.candidates: dict[int, SavedState] = {}
        self._actions = [bytearray() for _ in range(envs)]  # since the reset, or since the base
        self._actions_starts = [0] * envs  # the step at which those begin
        # A script's calls of an env in its episode, each with the number of steps before it.
        self.calls: dict[int, list[tuple[int, bytes]]] = {}
        self._limit = max_rebuild_steps
        self._too_long: set[int] = set()

    def length(self, env: int) -> int:
        return self.steps - self._starts[env]

    def actions(self, env: int) -> bytes | None:
        """Returns the actions that rebuild an episode, or None if it has not begun or they are too many."""
        if env in self._too_long or env in self.waiting or self.steps_to_rebuild(env) > self._limit:
            return None
        return bytes(self._actions[env])

    def steps_to_rebuild(self, env: int) -> int:
        return self.steps - self._actions_starts[env]

    def rebase(self, env: int) -> None:
        """Makes an episode's candidate its base, and drops the actions before that."""
        base = self.candidates.pop(env)
        start = self._starts[env] + base.length
        action_bytes = len(self._actions[env]) // self.steps_to_rebuild(env)
        del self._actions[env][: (start - self._actions_starts[env]) * action_bytes]
        self._actions_starts[env] = start
        self.bases[env] = base

    def begin(self, envs: list[int], first_number: int, seeds: list[int], observations: Observation) -> None:
        for env, number, seed, first in zip(envs, count(first_number), seeds, first_digests(observations)):
            self.numbers[env] = number
            self.seeds[env] = seed
            self.digests[env] = first
        self.waiting.difference_update(envs)

    def advance(self, actions: np.ndarray, outcomes: Outcomes) -> None:
        """Adds one step of every env.

        No Python runs for each env: `map` loops in C, and a deque of length 0 only uses it up.
        """
        if len(actions) == 1:
            self.advance_alone(actions, outcomes.row(0))
            return
        self._returns = list(map(add, self._returns, outcomes.scores.tolist()))
        self.digests = outcomes.digests(self.digests)
        deque(map(bytearray.extend, self._actions, rows_of(actions)), 0)
        self.steps += 1
        if self.steps % DROP_EVERY_STEPS == 0:
            self._drop_long_actions()

    def advance_alone(self, actions: np.ndarray, outcome: Outcome) -> None:
        """Does what `advance` does for one env, in a third of the time."""
        observation, reward, terminated, truncated, _, _, _, own_reward, _ = outcome
        self._returns[0] += reward if own_reward is None else own_reward
        self.digests[0] = digest(observation, reward, terminated, truncated, self.digests[0])
        self._actions[0] += actions.tobytes()
        self.steps += 1
        if self.steps % DROP_EVERY_STEPS == 0:
            self._drop_long_actions()

    def advance_by(self, stretch: Stretch) -> None:
        """Adds a stretch of steps of the only env."""
        self._returns[0] = reduce(add, stretch.rewards, self._returns[0])
        self.digests[0] = stretch_digest(stretch, self.digests[0])
        self._actions[0] += b"".join(stretch.taken)
        self.steps += len(stretch.seen)
        if self.steps % DROP_EVERY_STEPS < len(stretch.seen):
            self._drop_long_actions()

    def _drop_long_actions(self) -> None:
        are_too_long = map(lt, self._actions_starts, repeat(self.steps - self._limit))
        self._too_long.update(compress(count(), are_too_long))
        deque(map(bytearray.clear, map(self._actions.__getitem__, self._too_long)), 0)

    def end(self, env: int, carry: Any) -> EndedEpisode:
        ended = EndedEpisode(env, self._returns[env], self.steps - self._starts[env])
        self.carries[env] = carry
        self.seeds[env] = None
        self.numbers[env] = 0
        self.digests[env] = 0
        self._returns[env] = 0.0
        self._starts[env] = self.steps
        self._actions[env].clear()
        self._actions_starts[env] = self.steps
        self.bases.pop(env, None)
        self.candidates.pop(env, None)
        self._too_long.discard(env)
        self.calls.pop(env, None)
        self.waiting.add(env)
        return ended

    def note_call(self, env: int, call: bytes) -> None:
        if self.steps_to_rebuild(env) <= self._limit:
            self.calls.setdefault(env, []).append((self.length(env), call))

    def digests_under_way(self) -> list[int]:
        """Returns the digest of each episode that has taken a step."""
        return list(compress(self.digests, map(lt, self._starts, repeat(self.steps))))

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
                "base": self.bases[env]._asdict() if env in self.bases else None,
                "candidate": self.candidates[env]._asdict() if env in self.candidates else None,
            }
            for env, seed in enumerate(self.seeds)
        ]

    def load(self, states: list[State]) -> None:
        for env, state in enumerate(states):
            self.carries[env] = state["carry"]
            self.seeds[env] = state["seed"]
            self.numbers[env] = state["number"]
            self.digests[env] = state["digest"]
            self._returns[env] = state["total_reward"]
            self._starts[env] = self.steps - state["length"]
            self._actions[env] = bytearray(state["actions"] or b"")
            self._actions_starts[env] = self._starts[env]
            if state["base"]:
                self.bases[env] = SavedState(**state["base"])
                self._actions_starts[env] += self.bases[env].length
            if state["candidate"]:
                self.candidates[env] = SavedState(**state["candidate"])
            if state["calls"]:
                self.calls[env] = state["calls"]
        self.waiting = {env for env, seed in enumerate(self.seeds) if seed is None}
        self._too_long = {env for env, state in enumerate(states) if state["actions"] is None} - self.waiting


class Stacks:
    """Each env's newest frames, oldest first. An episode's first frame stands in for those before it."""

    def __init__(self, spec: Spec, envs: int, depth: int) -> None:
        self._depth = depth
        self.observations = {
            name: np.zeros((envs, depth, *part.shape), part.dtype) for name, part in spec.observation.items()
        }

    def detach(self) -> None:
        """Goes on in a copy, so that what was handed out stays as it is."""
        self.observations = {name: stacks.copy() for name, stacks in self.observations.items()}

    def push_all(self, observations: Observation) -> Observation:
        """Adds a frame for each env, and may keep the given arrays. Returns the stacks as they were."""
        before = self.observations
        self.observations = {}
        for name, stacks in before.items():
            newest = observations[name][:, None]
            if self._depth > 1:
                self.observations[name] = np.concatenate([stacks[:, 1:], newest], 1)
            else:
                self.observations[name] = newest
        return before

    def push_alone(self, observation: Observation) -> None:
        """Does what `push_all` does, for the observation of the only env."""
        stacks = {}
        for name, part in observation.items():
            stacks[name] = part[None, None]
        if self._depth > 1:
            for name, older in self.observations.items():
                stacks[name] = np.concatenate([older[:, 1:], stacks[name]], 1)
        self.observations = stacks

    def put_alone(self, content: bytes) -> None:
        """Replaces the only frame of the only env, which is one array, by these bytes."""
        ((name, older),) = self.observations.items()
        self.observations = {name: np.ndarray(older.shape, older.dtype, bytearray(content))}

    def begin(self, envs: np.ndarray, observations: Observation) -> None:
        """Fills the stacks of these envs with the first frames of their episodes."""
        for name, stacks in self.observations.items():
            stacks[envs] = observations[name][:, None]

    def of(self, env: int) -> Observation:
        """Returns a copy of one env's stack."""
        return {name: stacks[env].copy() for name, stacks in self.observations.items()}

    def put(self, env: int, frames: Observation) -> None:
        """Sets one env's stack, in place."""
        for name, stacks in self.observations.items():
            stacks[env] = frames[name]

    def push(self, envs: np.ndarray, observations: Observation) -> None:
        """Adds a frame for each of these envs, in place."""
        for name, stacks in self.observations.items():
            if self._depth > 1:
                stacks[envs, :-1] = stacks[envs, 1:]
            stacks[envs, -1] = observations[name]
