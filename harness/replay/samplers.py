"""Chooses which transitions of a store's window to learn from, and with what weights."""

import numpy as np

from harness.kernels import draws
from harness.replay.damage import Span
from harness.util.trees import State
from harness.util.units import round_up

WIDTH = 32
BITS = np.array(WIDTH.bit_length() - 1)  # As an array, which NumPy takes sooner than an int.
ALMOST_ALL = 1 - 1e-12  # Rounding must not step outside a node.
MAX_TOP_NODES = 8192  # Up to here, summing a whole level costs less than one more step down.
# The leaves and the nodes above them. A save or a load copies neither.
PEAK_BYTES_PER_SLOT = 5
MIN_ERROR = 1e-6  # It is added to each TD error, so that no transition has a priority of zero.
# Bulk work is done in pieces, so that it needs little memory.
NODES_AT_ONCE = 4096
SLOTS_AT_ONCE = 2**16


class Priorities:
    """A wide sum tree of about four bytes a slot.

    A node is always summed afresh from its children, so the leaves alone rebuild the tree bit for bit.
    """

    def __init__(self, slots: int) -> None:
        self._levels: list[np.ndarray] = [np.zeros((round_up(slots, WIDTH) // WIDTH, WIDTH), np.float32)]
        while self._levels[-1].size > MAX_TOP_NODES:
            self._levels.append(np.zeros((round_up(len(self._levels[-1]), WIDTH) // WIDTH, WIDTH)))
        self._flat = [level.reshape(-1) for level in self._levels]
        self.leaves = self._flat[0]

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self.leaves[slots] = priorities
        parents = slots >> BITS
        if len(slots) > 8 * WIDTH:
            parents = np.unique(parents)
        self._sum_up(parents)

    def load(self, leaves: np.ndarray) -> None:
        self.leaves[: len(leaves)] = leaves
        nodes = round_up(len(leaves), WIDTH) // WIDTH
        for start in range(0, nodes, NODES_AT_ONCE):
            self._sum_up(np.arange(start, min(nodes, start + NODES_AT_ONCE)))

    def find(self, shares: np.ndarray) -> np.ndarray:
        """Returns the slot at each share, from 0 up to 1, of the total priority.

        It is never one of priority zero.
        """
        top = self._flat[-1]
        ends = _running_sums(top)
        mass = np.minimum(shares, ALMOST_ALL) * ends[-1]
        nodes = ends.searchsorted(mass, "right")
        mass += top.take(nodes) - ends.take(nodes)
        for level in self._levels[-2::-1]:
            children = level.take(nodes, 0)
            ends = _running_sums(children)
            mass = np.minimum(np.maximum(mass, 0.0), ends[:, -1] * ALMOST_ALL)
            child = (ends > mass[:, None]).argmax(axis=1)
            nodes = nodes << BITS | child
            if level is not self._levels[0]:
                child += np.arange(0, children.size, WIDTH)
                mass += children.take(child) - ends.take(child)
        return nodes

    def _sum_up(self, nodes: np.ndarray) -> None:
        for below, above in zip(self._levels, self._flat[1:], strict=False):
            above[nodes] = np.add.reduce(below.take(nodes, 0).astype(np.float64, copy=False), 1)
            nodes = nodes >> BITS


def _running_sums(values: np.ndarray) -> np.ndarray:
    return np.add.accumulate(values.astype(np.float64, copy=False), -1)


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
