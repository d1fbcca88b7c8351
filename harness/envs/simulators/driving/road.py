"""An endless winding road. Its centre is a sum of waves in x, so a point's place on it is a lookup."""

import numpy as np

LANE_HALF_WIDTH_M = 2.0
ROAD_HALF_WIDTH_M = 3.5
# Each wave's range of lengths, and its steepest slope. The tightest bends have a radius of about 20 m.
WAVES = (((150.0, 260.0), 0.45), ((70.0, 110.0), 0.3), ((45.0, 60.0), 0.12))


class Road:
    def __init__(self, rng: np.random.Generator) -> None:
        self._frequencies = np.array([2 * np.pi / rng.uniform(*lengths) for lengths, _ in WAVES])
        self._slopes = np.array([slope for _, slope in WAVES]) * rng.uniform(0.7, 1.0, len(WAVES))
        self._phases = rng.uniform(0, 2 * np.pi, len(WAVES))

    def at(self, x: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the centre line's y and its slope."""
        angles = np.multiply.outer(x, self._frequencies) + self._phases
        centre = (np.sin(angles) * (self._slopes / self._frequencies)).sum(axis=-1)
        return centre, (np.cos(angles) * self._slopes).sum(axis=-1)
