"""Transitions on disk, each observation once. Frame stacks and n-step returns are built when read.

Envs step together, so transition `t` belongs to env `t % envs`. `save` names a range of the logs and
copies none of it. Files are only appended to, cut back to a saved state, or released when too old.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness import durable
from harness.replay.frames import Frames
from harness.replay.layout import Layout, row_bytes
from harness.replay.observations import Observation, ObservationLog
from harness.replay.rows import Rows
from harness.replay.segments import Damaged, Span
from harness.trees import State


@dataclass(frozen=True)
class Batch:
    """Transitions as arrays. In a store, each part of an observation is (batch, frame stack, ...)."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray  # the discounted sum of `n_steps` of them
    n_steps: np.ndarray  # fewer than asked for where the episode or the data ends
    terminated: np.ndarray  # false after a truncation, where the future still has a value
    next_observations: Any
    begins_episode: np.ndarray
    columns: dict[str, np.ndarray]
    numbers: np.ndarray  # which transitions these are
    weights: np.ndarray | None = None  # of a sample: they undo the bias of its draw


class Store:
    def __init__(self, folder: Path, layout: Layout) -> None:
        self.layout = layout
        self._folder = folder
        per_segment = layout.per_segment(row_bytes(layout.step_dtype))
        self._steps = Rows(folder, "steps", layout.step_dtype, per_segment)
        self._observations = [ObservationLog(folder, layout, env) for env in range(layout.envs)]
        self._logs: list[Rows | Frames] = [
            self._steps,
            *(log for env in self._observations for log in env.logs),
        ]

    @property
    def window(self) -> Span:
        """The numbers of the transitions that can be read: the newest `capacity` of them."""
        return max(0, self._steps.count - self.layout.capacity), self._steps.count

    def begin(self, env: int, observation: Observation) -> None:
        """Starts an episode. One that was still going in that env counts as truncated."""
        self._observations[env].append(observation)
        self._observations[env].age = 0

    def add(
        self, action: np.ndarray, reward: float, terminated: bool, observation: Observation, *columns: Any
    ) -> None:
        """Adds a step to the env whose turn it is."""
        env = self._observations[self._steps.count % len(self._observations)]
        self._steps.append((env.count - 1, reward, env.age, terminated, action, *columns))
        env.append(observation)
        env.age = min(env.age + 1, 255)

    def read(self, numbers: np.ndarray, n_step: int, gamma: float) -> Batch:
        first, returns, n_steps, terminated = self._look_ahead(numbers, n_step, gamma)
        # After one step the two stacks share all frames but one, and those are read once.
        depth, newest = self.layout.frame_stack, first["observation"][:, None]
        stack = newest + np.arange(1 - depth, 1)
        frames = np.concatenate([stack, newest + 1 if n_step == 1 else stack + n_steps[:, None]], axis=1)
        both = self._read_frames(numbers, np.maximum(frames, newest - first["age"][:, None]))
        return Batch(
            observations={name: part[:, :depth] for name, part in both.items()},
            actions=first["action"].copy(),
            rewards=returns,
            n_steps=n_steps,
            terminated=terminated,
            next_observations={name: part[:, -depth:] for name, part in both.items()},
            begins_episode=first["age"] == 0,
            columns={name: first[f"+{name}"].copy() for name in self.layout.columns},
            numbers=numbers,
        )

    def save(self) -> State:
        """Puts all data safely on disk. `spans` says which records of each log this state needs."""
        for log in self._logs:
            log.flush()
            log.files.sync()
        durable.sync_folder(self._folder)
        spans = self._spans()
        self._check_sizes(spans)
        envs = [env.save() for env in self._observations]
        return {"layout": self.layout.model_dump(), "spans": spans, "envs": envs}

    def load(self, state: State) -> None:
        """Changes no file. Raises Damaged if one is too short for this state."""
        for log in self._logs:
            log.reopen(state["spans"][log.files.log][1])
        for env, env_state in zip(self._observations, state["envs"], strict=True):
            env.load(env_state)
        self._check_sizes(state["spans"])

    def cut(self) -> None:
        """Deletes all that is newer than the loaded state. Call it before adding."""
        for log in self._logs:
            log.cut()

    def release(self, spans: dict[str, Span]) -> None:
        """Deletes the files that are wholly older than a saved state's spans."""
        for log in self._logs:
            log.release(spans[log.files.log][0])

    def verify(self, spans: dict[str, Span]) -> Iterator[Damaged]:
        """Reads every byte, from the start of the files that `spans` begin in up to their ends."""
        for log in self._logs:
            first, end = spans[log.files.log]
            log.reopen(end)
            yield from log.verify(first - first % log.files.per_segment)

    def close(self) -> None:
        for log in self._logs:
            log.close()

    def _look_ahead(self, numbers: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, ...]:
        """Each transition's record, and the return, length and termination of the steps from it on."""
        if n_step == 1:
            first = self._steps.read(numbers)
            return first, first["reward"].copy(), np.ones(len(numbers), np.int64), first["terminated"].copy()
        ahead = np.arange(n_step)
        later = numbers[:, None] + ahead * len(self._observations)
        steps = self._steps.read(np.where(later < self._steps.count, later, numbers[:, None]))
        # A new episode skips an observation, so only an unbroken episode counts them up one by one.
        unbroken = np.logical_and.accumulate(steps["observation"] == steps["observation"][:, :1] + ahead, 1)
        returns = (steps["reward"] * unbroken * gamma**ahead).sum(axis=1).astype(np.float32)
        return steps[:, 0], returns, unbroken.sum(axis=1), (steps["terminated"] & unbroken).any(axis=1)

    def _read_frames(self, numbers: np.ndarray, frames: np.ndarray) -> Observation:
        if len(self._observations) == 1:
            return self._observations[0].read(frames)
        fields = self.layout.observation.items()
        found = {name: np.empty(frames.shape + field.shape, field.dtype) for name, field in fields}
        envs = numbers % len(self._observations)
        for env in np.unique(envs):
            for name, part in self._observations[env].read(frames[envs == env]).items():
                found[name][envs == env] = part
        return found

    def _check_sizes(self, spans: dict[str, Span]) -> None:
        for log in self._logs:
            log.check_sizes(spans[log.files.log][0])

    def _spans(self) -> dict[str, Span]:
        first, end = self.window
        spans = {"steps": (first, end)}
        for number in range(first, first + len(self._observations)):
            env = self._observations[number % len(self._observations)]
            seen = int(self._steps.one(number)["observation"]) if number < end else env.count - 1
            spans |= env.spans(max(0, seen - self.layout.frame_stack + 1))
        return spans
