"""Which transitions of a store's window to learn from, and with what weights."""

import numpy as np

from harness.replay.priorities import PEAK_BYTES_PER_SLOT, Priorities
from harness.replay.segments import Span
from harness.trees import State

MIN_ERROR = 1e-6


class Uniform:
    HEAP_BYTES_EACH = 0

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def draw(self, window: Span, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Transition numbers, and the weights that undo the draw's bias."""
        return self._rng.integers(*window, size), np.ones(size, np.float32)

    def update(self, numbers: np.ndarray, errors: np.ndarray) -> None:
        """Errors do not move a uniform draw."""

    def save(self) -> State:
        """The random stream is saved by its owner."""
        return {}

    def load(self, state: State) -> None:
        pass


class Prioritized(Uniform):
    """Draws in proportion to error ** alpha. A new transition gets the highest priority so far."""

    HEAP_BYTES_EACH = PEAK_BYTES_PER_SLOT

    def __init__(self, rng: np.random.Generator, slots: int, alpha: float, beta: float) -> None:
        super().__init__(rng)
        self._slots, self._alpha, self._beta = slots, alpha, beta
        self._tree = Priorities(slots)
        self._highest = 1.0
        self._seen = 0

    def draw(self, window: Span, size: int) -> tuple[np.ndarray, np.ndarray]:
        first, end = window
        for start in range(max(first, self._seen), end, 2**16):
            self._tree.set(np.arange(start, min(end, start + 2**16)) % self._slots, self._highest)
        self._seen = end
        slots = self._tree.find((np.arange(size) + self._rng.random(size)) / size)
        priorities = self._tree.leaves[slots]
        return first + (slots - first) % self._slots, (priorities.min() / priorities) ** self._beta

    def update(self, numbers: np.ndarray, errors: np.ndarray) -> None:
        priorities = (np.abs(errors) + MIN_ERROR) ** self._alpha
        self._tree.set(numbers % self._slots, priorities)
        self._highest = max(self._highest, float(priorities.max()))

    def save(self) -> State:
        leaves = self._tree.leaves[: min(self._seen, self._slots)]
        return {"priorities": leaves, "highest": self._highest, "seen": self._seen}

    def load(self, state: State) -> None:
        self._tree.load(state["priorities"])
        self._highest, self._seen = state["highest"], state["seen"]
