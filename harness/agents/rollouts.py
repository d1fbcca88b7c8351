"""A full rollout as PPO learns from it: its advantages, and its minibatches in turn."""

from dataclasses import dataclass, field

import numpy as np

from harness.kernels.program import Program

Columns = dict[str, np.ndarray]


@dataclass
class Rollout:
    """Holds only arrays and numbers, since under train.overlap a checkpoint may fall between minibatches."""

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

    def next_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Returns the rows of the next minibatch. Sizes differ by at most one."""
        count = self.updates // self.epochs
        place = self.done % count
        if place == 0:
            self.order = self.kept[self._shuffled(rng)]
        size, longer_batches = divmod(len(self.kept), count)
        start = place * size + min(place, longer_batches)
        if place < longer_batches:
            size += 1
        self.done += 1
        return self.order[start : start + size]

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Returns an order of the kept rows. Those of a sequence stay together, and in their order."""
        numbers = self.columns.get("sequences")
        if numbers is None:
            return rng.permutation(len(self.kept))
        return np.argsort(rng.permutation(numbers.max() + 1)[numbers[self.kept]], kind="stable")


def sequences(begins: np.ndarray, envs: int, most_steps: int) -> np.ndarray:
    """Returns a number for each row, shared by up to so many steps that follow one another in an episode."""
    steps = np.arange(len(begins) // envs)[:, None]
    began = np.maximum.accumulate(np.where(begins.reshape(-1, envs), steps, 0), axis=0)
    is_first = (steps - began) % most_steps == 0
    return is_first.T.cumsum().reshape(envs, -1).T.ravel()


def standardized(values: np.ndarray, kept: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Standardizes all values by the mean and the deviation of the kept rows."""
    return (values - values[kept].mean()) / (values[kept].std() + 1e-8)


def discounted(values: np.ndarray, begins: np.ndarray, decay: float) -> np.ndarray:
    """Returns each step's value plus its episode's later ones, decayed. Rows are steps, and columns envs."""
    sums = values.astype(np.float32, order="C")
    program = Program()
    program.add("discount", sums, np.ascontiguousarray(begins, bool), sums.size, sums.shape[1], float(decay))
    program.run()
    return sums
