"""A running mean and variance."""

import numpy as np

CLIP = 10.0


class Moments:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.load({"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)})

    def add(self, values: np.ndarray) -> None:
        count, mean, variance = self._state["count"], self._state["mean"], self._state["variance"]
        share = len(values) / (count + len(values))
        shift = values.mean(axis=0, dtype=np.float64) - mean
        variance = (1 - share) * (variance + share * shift**2) + share * values.var(axis=0, dtype=np.float64)
        self.load({"count": count + len(values), "mean": mean + share * shift, "variance": variance})

    def standardize(self, values: np.ndarray) -> np.ndarray:
        return self.rescale(values - self._mean)

    def rescale(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(values * self._factor, -CLIP), CLIP)

    def as_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """What `standardize` subtracts, and then multiplies by."""
        return self._mean, self._factor

    def save(self) -> dict[str, np.ndarray]:
        return self._state

    def load(self, state: dict[str, np.ndarray]) -> None:
        self._state = {name: np.asarray(value) for name, value in state.items()}
        self._mean = self._state["mean"].astype(np.float32)
        self._factor = np.asarray(1 / np.sqrt(self._state["variance"] + 1e-8), np.float32)
