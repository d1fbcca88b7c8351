"""Episodes as a stream of small pieces, in the env's own units, so that none has to fit in memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data.changes import Changes
from harness.envs.spec import Spec
from harness.errors import Refused
from harness.replay.observations import Observation
from harness.util.units import MIB

PIECE_BYTES = 2 * MIB
MOST_STEPS_EACH = 8192


@dataclass(frozen=True)
class Start:
    """An episode's first observation, as a batch of one."""

    name: str  # for messages
    observations: Observation
    is_reset: bool = True  # or else the episode's earlier steps are gone


@dataclass(frozen=True)
class Steps:
    """The next steps of an episode. An episode whose last step is not terminated was truncated."""

    observations: Observation  # after each step
    actions: list[np.ndarray]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


Piece = Start | Steps


@dataclass(frozen=True)
class Data:
    """Episodes that are read as they are asked for, and what is known to have changed their values."""

    pieces: Iterator[Piece]
    changes: Changes
    bounds: Mapping[str, tuple[Any, Any]]  # the lowest and highest values of each part, where it tells them


@dataclass(frozen=True)
class Column:
    """One array of an episode in a file."""

    name: str
    shape: tuple[int, ...]  # with its number of rows first
    take: Callable[[int], np.ndarray]  # gives so many more rows
    holds_bytes: bool = False  # so that each row may be a picture's file
    is_flattened: bool = False  # Its file keeps each row as a vector, whatever its shape.

    def shaped(self, rows: int, shape: tuple[int, ...]) -> Callable[[int], np.ndarray]:
        """Returns `take` for rows of this shape. It refuses a column that has others, or not so many."""
        own_sides = [side for side in self.shape[1:] if side != 1]
        wanted = [math.prod(shape)] if self.is_flattened else shape
        if own_sides != [side for side in wanted if side != 1]:
            raise Refused(f"Each row of {self.name} has the shape {self.shape[1:]}, and the env has {shape}.")
        if self.shape[:1] != (rows,):
            has = self.shape[0] if self.shape else 0
            raise Refused(
                f"{self.name} has {has:,} rows, and must have {rows:,}: an episode has a reward for each "
                "action, and one observation more."
            )
        return lambda count: self.take(count).reshape(count, *shape)


@dataclass(frozen=True)
class Episode:
    """An episode's columns, as a file has them."""

    name: str
    observations: Mapping[str, Column]
    actions: list[Column]
    rewards: Column
    terminated: Column
    truncated: Column
    is_reset: bool = True

    def pieces(self, spec: Spec, action_shapes: list[tuple[int, ...]]) -> Iterator[Piece]:
        steps = self.rewards.shape[0] if self.rewards.shape else 0
        if not steps:
            return
        parts = {
            name: self.observations[name].shaped(steps + 1, part.shape)
            for name, part in spec.observation.items()
        }
        actions = [each.shaped(steps, shape) for each, shape in zip(self.actions, action_shapes, strict=True)]
        rewards = self.rewards.shaped(steps, ())
        terminated = self.terminated.shaped(steps, ())
        truncated = self.truncated.shaped(steps, ())

        yield Start(self.name, {name: take(1) for name, take in parts.items()}, self.is_reset)
        size = steps_each(spec)
        for done in range(0, steps, size):
            count = min(size, steps - done)
            seen = {name: take(count) for name, take in parts.items()}
            taken = [take(count) for take in actions]
            yield Steps(seen, taken, rewards(count), terminated(count), truncated(count))


def steps_each(spec: Spec) -> int:
    """Returns how many steps go into one piece."""
    step_bytes = sum(part.nbytes for part in spec.observation.values()) + 8 * math.prod(spec.actions.shape)
    return max(1, min(PIECE_BYTES // step_bytes, MOST_STEPS_EACH))
