"""Chooses which transitions of a store's window to learn from, and with what weights."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from harness.kernels import draws, library
from harness.replay.damage import Span
from harness.util.trees import State
from harness.util.units import round_up

WIDTH = 32  # as in kernels/priorities.c
MAX_TOP_NODES = 8192  # Up to here, summing a whole level costs less than one more step down.
# The leaves and the nodes above them. A save or a load copies neither.
PEAK_BYTES_PER_SLOT = 5
MIN_ERROR = 1e-6  # It is added to each TD error, so that no transition has a priority of zero.
# Bulk work is done in pieces, so that it needs little memory.
SLOTS_AT_ONCE = 2**16


class Priorities:
    """A wide sum tree of about four bytes a slot.

    A node is always summed afresh from its children, so the leaves alone rebuild the tree bit for bit.
    """

    def __init__(self, slots: int) -> None:
        self._levels: list[np.ndarray] = [np.zeros((round_up(slots, WIDTH) // WIDTH, WIDTH), np.float32)]
        while self._levels[-1].size > MAX_TOP_NODES:
            self._levels.append(np.zeros((round_up(len(self._levels[-1]), WIDTH) // WIDTH, WIDTH)))
        self.leaves = self._levels[0].reshape(-1)
        self._ends = np.empty(self._levels[-1].size)
        # The fields of a `struct tree`.
        words = [self._ends.ctypes.data, len(self._ends), len(self._levels)]
        self._tree = np.array(words + [level.ctypes.data for level in self._levels], np.int64).tobytes()

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        """Sets the priorities of these slots, none of which is negative."""
        self.leaves[slots] = priorities
        self._sum_up(slots)

    def load(self, leaves: np.ndarray) -> None:
        self.leaves[: len(leaves)] = leaves
        for start in range(0, len(leaves), SLOTS_AT_ONCE):
            self._sum_up(np.arange(start, min(len(leaves), start + SLOTS_AT_ONCE), WIDTH))

    def find(self, shares: np.ndarray) -> np.ndarray:
        """Returns the slot at each share, from 0 up to 1, of the total priority.

        It is never one of priority zero.
        """
        slots = np.empty(len(shares), np.int64)
        if len(slots):
            given = shares.astype(np.float64, copy=False).tobytes()
            _find_leaves()(self._tree, given, len(slots), ctypes.c_int64.from_buffer(slots.data))
        return slots

    def _sum_up(self, slots: np.ndarray) -> None:
        _sum_up()(self._tree, slots.astype(np.int64, copy=False).tobytes(), slots.size)


@cache
def _find_leaves() -> Any:
    kernel = library.load().find_leaves
    kernel.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)]
    return kernel


@cache
def _sum_up() -> Any:
    kernel = library.load().sum_up
    kernel.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64]
    return kernel


class Uniform:
    """Draws every transition with the same probability."""

    HEAP_BYTES_EACH = 0

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def draw(self, window: Span, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns transition numbers, and the weights that undo the draw's bias."""
        weights = np.empty(size, np.float32)
        weights.fill(1)  # These two lines take half the time of `np.ones`.
        return draws.integers(self._rng, *window, size), weights

    def update(self, numbers: np.ndarray, errors: np.ndarray) -> None:
        """Does nothing, since TD errors do not move a uniform draw."""

    def save(self) -> State:
        """Returns the sampler's state. The random stream is saved by its owner."""
        return {}

    def load(self, state: State) -> None:
        pass


class Prioritized(Uniform):
    """Draws in proportion to |TD error| ** alpha. A new transition gets the highest priority so far."""

    HEAP_BYTES_EACH = PEAK_BYTES_PER_SLOT

    def __init__(self, rng: np.random.Generator, slots: int, alpha: float, beta: float) -> None:
        super().__init__(rng)
        self._slots = slots
        self._alpha = alpha
        self._beta = beta
        self._tree = Priorities(slots)
        self._highest = 1.0
        self._seen = 0

    def draw(self, window: Span, size: int) -> tuple[np.ndarray, np.ndarray]:
        first, end = window
        for start in range(max(first, self._seen), end, SLOTS_AT_ONCE):
            self._tree.set(np.arange(start, min(end, start + SLOTS_AT_ONCE)) % self._slots, self._highest)
        self._seen = end
        slots = self._tree.find((np.arange(size) + self._rng.random(size)) / size)
        priorities = self._tree.leaves.take(slots)
        weights = (priorities[priorities.argmin()] / priorities) ** self._beta
        if first == 0:  # The slots have not wrapped round yet.
            return slots, weights
        return first + (slots - first) % self._slots, weights

    def update(self, numbers: np.ndarray, errors: np.ndarray) -> None:
        priorities = (np.abs(errors) + MIN_ERROR) ** self._alpha
        self._tree.set(numbers % self._slots, priorities)
        self._highest = max(self._highest, priorities.item(priorities.argmax()))

    def refresh_highest(self) -> None:
        if self._seen:
            self._highest = self._tree.leaves[: self._seen].max().item()

    def save(self) -> State:
        leaves = self._tree.leaves[: min(self._seen, self._slots)]
        return {"priorities": leaves, "highest": self._highest, "seen": self._seen}

    def load(self, state: State) -> None:
        self._tree.load(state["priorities"])
        self._highest = state["highest"]
        self._seen = state["seen"]
