"""Exploration's draws, each correlated with the one before. A single draw keeps its distribution."""

import math

import numpy as np


class Noise:
    def __init__(self, rng: np.random.Generator, correlation: float) -> None:
        self._rng = rng
        self._correlation = correlation
        self.last: dict[str, np.ndarray] = {}

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns standard normal numbers."""
        noise = self._rng.standard_normal(shape, np.float32)
        if self._correlation:
            if "normal" in self.last:
                noise = self._correlation * self.last["normal"] + math.sqrt(1 - self._correlation**2) * noise
            self.last["normal"] = noise
        return noise

    def held(self, fresh: np.ndarray, name: str = "held") -> np.ndarray:
        """Returns each env's fresh row, or its last one with the correlation as the probability.

        Draws of another kind need another `name`.
        """
        if not self._correlation:
            return fresh
        keeps = self._rng.random((len(fresh), 1)) < self._correlation
        self.last[name] = np.where(keeps, self.last.get(name, fresh), fresh)
        return self.last[name]
