"""Sampling in proportion to priority, from a wide sum tree of about four bytes a slot.

A node is always summed afresh from its children, so the leaves alone rebuild the tree bit for bit.
"""

import numpy as np

from harness.units import round_up

WIDTH = 32
ALMOST_ALL = 1 - 1e-12  # Rounding must not step outside a node.
MAX_TOP_NODES = 8192  # Up to here, summing a whole level costs less than one more step down.
# The leaves and the nodes above them. A save or a load copies neither.
PEAK_BYTES_PER_SLOT = 5


class Priorities:
    def __init__(self, slots: int) -> None:
        self._levels: list[np.ndarray] = [np.zeros((round_up(slots, WIDTH) // WIDTH, WIDTH), np.float32)]
        while self._levels[-1].size > MAX_TOP_NODES:
            self._levels.append(np.zeros((round_up(len(self._levels[-1]), WIDTH) // WIDTH, WIDTH)))
        self.leaves = self._levels[0].reshape(-1)

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self.leaves[slots] = priorities
        self._sum_up(np.unique(slots // WIDTH) if len(slots) > 8 * WIDTH else slots // WIDTH)

    def load(self, leaves: np.ndarray) -> None:
        self.leaves[: len(leaves)] = leaves
        nodes = round_up(len(leaves), WIDTH) // WIDTH
        for start in range(0, nodes, 4096):
            self._sum_up(np.arange(start, min(nodes, start + 4096)))

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The slot at each share, from 0 up to 1, of the total priority. Never one of priority zero."""
        top = self._levels[-1].reshape(-1)
        ends = top.cumsum(dtype=np.float64)
        mass = np.minimum(shares, ALMOST_ALL) * ends[-1]
        nodes = ends.searchsorted(mass, "right")
        mass += top.take(nodes) - ends.take(nodes)
        firsts = np.arange(0, WIDTH * len(shares), WIDTH)
        for level in reversed(self._levels[:-1]):
            children = level.take(nodes, 0)
            ends = children.cumsum(axis=1, dtype=np.float64)
            mass = np.minimum(np.maximum(mass, 0), ends[:, -1] * ALMOST_ALL)
            child = (ends > mass[:, None]).argmax(axis=1)
            mass += children.take(firsts + child) - ends.take(firsts + child)
            nodes = nodes * WIDTH + child
        return nodes

    def _sum_up(self, nodes: np.ndarray) -> None:
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            above.reshape(-1)[nodes] = below[nodes].sum(axis=1, dtype=np.float64)
            nodes = nodes // WIDTH
