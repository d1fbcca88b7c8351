"""Hindsight relabelling: a sampled step is given a goal that its episode went on to reach, and the reward
that the env names for that. The store keeps what really happened."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from harness.config.schema import EnvConfig
from harness.envs.goals import ACHIEVED, DESIRED, require_goal_parts
from harness.envs.pool import EnvPool
from harness.errors import Refused
from harness.replay.store import Batch, Store

CHECK_EVERY_BATCHES = 64
ODD_STEPS = 3
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Hindsight:
    """How a batch is relabelled. `share` is the probability that a step gets another goal.

    With `goals` "future", that is the one reached after any step from this one on. With "final", it is the
    one reached after the episode's last.
    """

    goals: Literal["future", "final"] = "future"
    share: float = 0.8

    def __post_init__(self) -> None:
        if self.goals not in ("future", "final") or not 0 < self.share <= 1:
            raise Refused(f"{self} needs goals of future or final, and a share above 0 and up to 1.")


class Relabeller:
    def __init__(self, store: Store, pool: EnvPool, rng: np.random.Generator, config: EnvConfig) -> None:
        require_goal_parts(pool.spec)
        self._store = store
        self._pool = pool
        self._rng = rng
        self._clips = config.clip_reward
        self._checks = config.score is not None  # An older run goes on as it began.
        self._batches = 0
        self._odd_steps: set[int] = set()
        self._relabelled_rewards = np.zeros(0)  # of the latest batch

    def _check(self, steps: Batch) -> None:
        """Refuses if steps were stored with rewards that a relabelled step could never get.

        A goal at the very edge of being reached may round either way, so one such step proves nothing.
        """
        seen = steps.next_observations
        rewards, _ = self._judge(seen[ACHIEVED][:, -1], seen[DESIRED][:, -1])
        differs = ~np.isclose(rewards, steps.rewards, TOLERANCE, TOLERANCE)
        for row in np.flatnonzero(differs).tolist():
            stored = steps.rewards[row]
            if np.isclose(stored, [*rewards, *self._relabelled_rewards], TOLERANCE, TOLERANCE).any():
                continue
            self._odd_steps.add(int(steps.numbers[row]))
            if len(self._odd_steps) >= ODD_STEPS:
                raise Refused(
                    f"A step was stored with the reward {stored:g}, and hindsight would give it "
                    f"{rewards[row]:g} for the same goals. Whatever else changes rewards would be missing "
                    "from relabelled steps. Make that a gymnasium.RewardWrapper, or give it a "
                    "compute_reward() of its own. NormalizeReward cannot be used with hindsight."
                )

    def relabel(self, batch: Batch, hindsight: Hindsight) -> Batch:
        """Returns the batch with other goals in some rows.

        Such a row spans one step, since the later ones were played for another goal.
        """
        rows = np.flatnonzero(self._rng.random(len(batch.numbers)) < hindsight.share)
        if not len(rows):
            return batch
        single = self._store.read(batch.numbers, 1, 1.0) if batch.n_steps.max() > 1 else batch
        left = self._store.steps_left(single)[rows]
        ahead = self._rng.integers(left + 1) if hindsight.goals == "future" else left
        later = self._store.read(single.numbers[rows] + ahead * self._store.layout.envs, 1, 1.0)
        is_own = later.episodes == single.episodes[rows]  # Another stands in for a step that is lost.
        rows = rows[is_own]
        if not len(rows):
            return batch
        goals = later.next_observations[ACHIEVED][is_own, -1]
        rewards, terminated = self._judge(single.next_observations[ACHIEVED][rows, -1], goals)
        self._relabelled_rewards = rewards
        if self._checks and self._batches % CHECK_EVERY_BATCHES == 0:
            self._check(single)
        self._batches += 1
        if terminated is None:  # The env names none.
            terminated = single.terminated[rows]

        def mixed(old: np.ndarray, new: np.ndarray | int) -> np.ndarray:
            copy = old.copy()
            copy[rows] = new
            return copy

        seen = {
            name: mixed(part, single.next_observations[name][rows])
            for name, part in batch.next_observations.items()
        }
        seen[DESIRED][rows] = goals[:, None]
        return replace(
            batch,
            observations=batch.observations | {DESIRED: mixed(batch.observations[DESIRED], goals[:, None])},
            next_observations=seen,
            rewards=mixed(batch.rewards, rewards),
            terminated=mixed(batch.terminated, terminated),
            n_steps=mixed(batch.n_steps, 1),
        )

    def _judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        rewards, terminated = self._pool.judge_goals(achieved, desired)
        if self._clips:
            rewards = rewards.clip(-1, 1)
        return rewards, terminated
