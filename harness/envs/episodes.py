"""A step's outcome, an episode as the seed and actions that rebuild it, and the frames that an agent sees."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from harness.envs.spec import Spec
from harness.replay.observations import Observation

_PACK = struct.Struct("<d??").pack


class Outcome(NamedTuple):
    observation: Observation
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    carry: Any = None  # at an episode's end, the env's state that outlives it
    info: dict[str, float] | None = None  # the keys that the config asks for
    failure: str | None = None  # what the env raised, under env.skip_failing_episodes

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def digest(self, before: int = 0) -> int:
        """A running hash of an episode, which tells whether playing it again gave the same."""
        digest = xxhash.xxh3_64_intdigest(_PACK(self.reward, self.terminated, self.truncated), before)
        for part in self.observation.values():
            digest = xxhash.xxh3_64_intdigest(part, digest)  # type: ignore[arg-type]
        return digest


@dataclass
class Episode:
    carry: Any = None  # the env's own lasting state, as it was before the reset
    seed: int | None = None  # None until the reset has been done
    actions: bytearray | None = None  # None once the episode is too long to rebuild
    length: int = 0
    total_reward: float = 0.0
    digest: int = 0
    number: int = 0  # in the order that episodes began, from 1

    def begin(self, number: int, seed: int, observation: Observation) -> None:
        self.number = number
        self.seed, self.actions, self.digest = seed, bytearray(), Outcome(observation).digest()

    def advance(self, action: bytes, outcome: Outcome, max_rebuild_steps: int) -> None:
        self.length += 1
        self.total_reward += outcome.reward
        self.digest = outcome.digest(self.digest)
        if self.actions is not None and self.length <= max_rebuild_steps:
            self.actions += action
        else:
            self.actions = None

    def save(self) -> dict[str, Any]:
        return vars(self) | {"actions": None if self.actions is None else bytes(self.actions)}

    @staticmethod
    def load(state: dict[str, Any]) -> "Episode":
        episode = Episode(**state)
        episode.actions = None if episode.actions is None else bytearray(episode.actions)
        return episode


class Stacks:
    """Each env's newest frames, oldest first. An episode's first frame stands in for those before it."""

    def __init__(self, spec: Spec, envs: int, depth: int) -> None:
        parts = spec.observation.items()
        self.observations = {name: np.zeros((envs, depth, *part.shape), part.dtype) for name, part in parts}

    def detach(self) -> None:
        """Goes on in a copy, so that what was handed out stays as it is."""
        self.observations = {name: stacks.copy() for name, stacks in self.observations.items()}

    def push_all(self, observations: list[Observation]) -> Observation:
        """One for each env. Returns the stacks as they were."""
        before, self.observations = self.observations, {}
        for name, stacks in before.items():
            newest = np.array([each[name] for each in observations])[:, None]
            self.observations[name] = (
                np.concatenate([stacks[:, 1:], newest], 1) if stacks.shape[1] > 1 else newest
            )
        return before

    def begin(self, env: int, observation: Observation) -> None:
        for name, stacks in self.observations.items():
            stacks[env] = observation[name]

    def push(self, env: int, observation: Observation) -> None:
        for name, stacks in self.observations.items():
            if stacks.shape[1] > 1:
                stacks[env, :-1] = stacks[env, 1:]
            stacks[env, -1] = observation[name]
