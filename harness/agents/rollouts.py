"""A full rollout as PPO learns from it: its advantages, and its minibatches in turn."""

from dataclasses import dataclass, field

import numpy as np

Columns = dict[str, np.ndarray]


@dataclass
class Rollout:
    """Plain arrays and numbers, since under train.overlap a checkpoint may fall between two minibatches."""

    numbers: np.ndarray  # of its transitions
    columns: Columns  # with a row for each of those
    kept: np.ndarray  # the rows to learn from
    batch_size: int
    epochs: int
    done: int = 0  # updates
    order: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # of this epoch's rows

    @property
    def updates(self) -> int:
        return self.epochs * -(-len(self.kept) // self.batch_size)

    def next_batch(self, rng: np.random.Generator) -> tuple[np.ndarray, Columns]:
        """An epoch's batches differ in size by at most one."""
        count = self.updates // self.epochs
        if not (place := self.done % count):
            self.order = self.kept[rng.permutation(len(self.kept))]
        size, longer = divmod(len(self.kept), count)
        rows = self.order[place * size + min(place, longer) :][: size + (place < longer)]
        self.done += 1
        return self.numbers[rows], {name: column.take(rows, 0) for name, column in self.columns.items()}


def discounted(values: np.ndarray, begins: np.ndarray, decay: float) -> np.ndarray:
    """Each step's value plus its episode's later ones, decayed. Rows are steps, and columns are envs."""
    sums = values.copy()
    for row in reversed(range(len(sums) - 1)):
        sums[row] += decay * sums[row + 1] * ~begins[row + 1]
    return sums
