"""The factor for a picture's values: from its space's bounds, or from the values if those are far off."""

import numpy as np

from harness.trees import State

# Bounds are far off if they leave the brightest value outside this range.
LOWEST_PEAK, HIGHEST_PEAK = 1 / 256, 8
DIM_PICTURES = 256  # An episode may begin in the dark, so it takes this many to count as dim.


class Scale:
    def __init__(self, declared: float) -> None:
        self.declared = self.factor = declared
        self.is_fixed = False
        self._peak, self._seen = 0.0, 0

    def measure(self, pictures: np.ndarray) -> None:
        if self.is_fixed:
            return
        self._peak = max(self._peak, float(pictures.max()), -float(pictures.min()))
        self._seen += len(pictures)
        brightest = self._peak * self.declared
        is_dim = self._peak > 1e-30 and brightest < LOWEST_PEAK and self._seen >= DIM_PICTURES
        self.factor = 1 / self._peak if is_dim or brightest > HIGHEST_PEAK else self.declared

    def fix(self, factor: float) -> None:
        """For weights that were trained with this factor."""
        self.factor, self.is_fixed = factor, True

    def save(self) -> State:
        return dict(vars(self))

    def load(self, state: State | None) -> None:
        """An older checkpoint has no state, and its weights were trained with the declared factor."""
        vars(self).update(state or {"factor": self.declared, "is_fixed": True})
