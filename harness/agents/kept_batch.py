"""An off-policy agent's batch in arrays that each update fills again."""

from typing import Any

import numpy as np

from harness.job import Replay
from harness.kernels import draws


class KeptBatch:
    """Holds uniform draws of single steps in RLlib's form, for one `part` of float32."""

    def __init__(self, replay: Replay, rng: np.random.Generator, size: int, part: str) -> None:
        self._store = replay.store
        self._kept = self._store.keep(size)
        self._draw = draws.integers_into(rng, self._kept.records)
        self.numbers = self._kept.records
        found = self._kept.found
        self.columns: dict[str, Any] = {
            "obs": found.observations[part].reshape(size, -1),
            "new_obs": found.next_observations[part].reshape(size, -1),
            "actions": found.actions,
            "rewards": found.rewards,
            "terminateds": found.terminated,
            "n_step": found.n_steps,
            "weights": np.ones(size, np.float32),
        }

    def draw(self) -> bool:
        """Draws new `numbers`, and says whether it could read their `columns`. If not, the replay must."""
        self._draw(*self._store.window)
        return self._store.fill(self._kept)
