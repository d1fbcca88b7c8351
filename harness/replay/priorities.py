"""Sampling in proportion to priority, from a wide sum tree of about four bytes a slot.

A node is always summed afresh from its children, so the leaves alone rebuild the tree bit for bit.
"""

import numpy as np

from harness.units import round_up

WIDTH = 32
# The leaves and the nodes above them, and the two copies of the leaves that a save or a load makes.
PEAK_BYTES_PER_SLOT = 13


class Priorities:
    def __init__(self, slots: int) -> None:
        self._levels: list[np.ndarray] = [np.zeros((round_up(slots, WIDTH) // WIDTH, WIDTH), np.float32)]
        while len(self._levels[-1]) > 1:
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
        nodes, each = np.zeros(len(shares), np.int64), np.arange(len(shares))
        mass = shares * self._levels[-1].sum(dtype=np.float64)
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(axis=1, dtype=np.float64)
            mass = np.clip(mass, 0, ends[:, -1] * (1 - 1e-12))  # Rounding must not step outside the node.
            child = (ends > mass[:, None]).argmax(axis=1)
            mass = mass - ends[each, child] + children[each, child]
            nodes = nodes * WIDTH + child
        return nodes

    def _sum_up(self, nodes: np.ndarray) -> None:
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            above.reshape(-1)[nodes] = below[nodes].sum(axis=1, dtype=np.float64)
            nodes = nodes // WIDTH
