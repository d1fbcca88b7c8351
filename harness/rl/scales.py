"""Brings a picture's values into the range that a network expects."""

import numpy as np

from harness.envs.spec import Part
from harness.util.trees import State

# These three are of the values that the declared bounds alone would give.
HIGHEST_PEAK = 8
NARROWEST_SPAN = 1 / 4
LOWEST_PEAK = 1 / 256  # in place of the span, in a run that has no env.picture_scale
DIM_PICTURES = 256  # An episode may begin in the dark, so it takes this many to count as dim.
TINY = 1e-30  # Its inverse still fits a float32.


class Scale:
    """A network's input is `(value - offset) * factor`.

    Both come from the space's bounds, unless the values that training has seen fit those badly.
    """

    def __init__(self, part: Part) -> None:
        self.declared = part.scale
        self.factor = part.scale
        self.offset = 0.0
        self._stretches = part.scaling == "observed"
        is_bytes = np.dtype(part.dtype).itemsize == 1
        self._keeps_bounds = part.scaling == "bounds" or (is_bytes and not self._stretches)
        self.is_fixed = self._keeps_bounds
        self._may_overflow = _largest_value(np.dtype(part.dtype)) * self.declared > HIGHEST_PEAK
        self._lowest = np.inf
        self._highest = -np.inf
        self._seen = 0

    def measure(self, pictures: np.ndarray) -> None:
        """Takes in a batch of pictures, and moves the offset and the factor if they call for it."""
        if self.is_fixed or not len(pictures):
            return
        self._lowest = min(self._lowest, float(pictures.min()))
        self._highest = max(self._highest, float(pictures.max()))
        self._seen += len(pictures)
        peak = max(self._highest, -self._lowest)
        self.offset = 0.0
        self.factor = 1 / peak if peak * self.declared > HIGHEST_PEAK else self.declared
        if self._stretches:
            self._stretch()
        elif self._seen >= DIM_PICTURES and peak > TINY and peak * self.declared < LOWEST_PEAK:
            self.factor = 1 / peak

    def fix(self, factor: float, offset: float = 0.0) -> None:
        """Keeps the factor and the offset that some weights were trained with."""
        self.factor = factor
        self.offset = offset
        self.is_fixed = True

    def save(self) -> State:
        return {
            "factor": self.factor,
            "offset": self.offset,
            "is_fixed": self.is_fixed,
            "range": [self._lowest, self._highest] if self._seen else None,
            "seen": self._seen,
        }

    def load(self, state: State) -> None:
        self.factor = state["factor"]
        self.offset = state["offset"]
        self.is_fixed = self._keeps_bounds or state["is_fixed"]
        self._lowest, self._highest = state["range"] or (np.inf, -np.inf)
        self._seen = state["seen"]

    def _stretch(self) -> None:
        """Spreads values that lie close together over 0 to 1, or over -1 to 1 if they have both signs."""
        span = self._highest - self._lowest
        if span * self.factor >= NARROWEST_SPAN:
            # The span only grows, so such pictures need never be measured again.
            self.is_fixed = not self._may_overflow
        elif self._seen >= DIM_PICTURES and span > TINY:
            self.offset = min(max(0.0, self._lowest), self._highest)
            self.factor = 1 / max(self._highest - self.offset, self.offset - self._lowest)


def _largest_value(dtype: np.dtype) -> float:
    if dtype.kind == "b":
        return 1.0
    return np.inf if dtype.kind == "f" else float(np.iinfo(dtype).max)
