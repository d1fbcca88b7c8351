"""The replay store as training code reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from harness.config.schema import Config
from harness.envs.pool import EnvPool
from harness.errors import Refused
from harness.job.hindsight import Hindsight, Relabeller
from harness.replay.damage import Span
from harness.replay.layout import Field
from harness.replay.rows import extremes
from harness.replay.samplers import Prioritized, Uniform
from harness.replay.store import Batch, Store
from harness.util import seeds, trees
from harness.util.trees import State


@dataclass(frozen=True)
class Column:
    """Something of your own that is stored with each step, such as an action's log-probability."""

    shape: tuple[int, ...] = ()
    dtype: Any = "float32"

    def field(self, name: str) -> Field:
        try:
            if np.dtype(self.dtype).str not in trees.DTYPES:
                raise TypeError
            return Field(shape=self.shape, dtype=np.dtype(self.dtype).name)
        except (TypeError, ValueError):
            raise Refused(
                f"The column {name} needs a tuple of sizes and a NumPy dtype of numbers, and has {self}."
            ) from None


class Replay:
    """The newest `capacity` transitions, numbered from 0. With N envs, transition `t` is env `t % N`'s."""

    def __init__(
        self,
        store: Store,
        pool: EnvPool,
        config: Config,
        priorities: tuple[float, float] | None,
        saved: State | None,
    ) -> None:
        self.capacity = store.layout.capacity
        self.given = 0  # The transitions below this number are those of given data and of a demonstrator.
        self.convert: Callable[[Batch], Batch] = lambda batch: batch
        self.attached: dict[str, Any] = {}
        self.store = store
        self._pool = pool
        self._config = config
        self._rng = seeds.generator(config.seed, seeds.Stream.REPLAY)
        self._sampler: Prioritized | Uniform
        if priorities:
            self._sampler = Prioritized(self._rng, self.capacity, *priorities)
        else:
            self._sampler = Uniform(self._rng)
        self.heap_bytes_each = self._sampler.HEAP_BYTES_EACH
        if saved:
            self._rng.bit_generator.state = saved["rng"]
            self.attached = saved["attached"]
            self._sampler.load(saved)

    def __len__(self) -> int:
        first, end = self.window
        return end - first - self.store.lost.count(self.window)

    @property
    def window(self) -> Span:
        """The number of the oldest transition, and of the next to come."""
        return self.store.window

    def sample(
        self, size: int, n_step: int = 1, gamma: float | None = None, hindsight: Hindsight | None = None
    ) -> Batch:
        """Returns `size` transitions, drawn at random and with replacement.

        With `n_step`, each reward is the sum over so many steps, discounted by `gamma`. `hindsight` gives
        some of the transitions other goals.
        """
        if not len(self):
            raise Refused("The replay is empty. Sample it once the envs have taken a step.")
        numbers, weights = self._sampler.draw(self.window, size)
        batch = self.read(numbers, n_step, gamma, hindsight)
        if self.store.has_idle:
            idle = numbers[batch.numbers != numbers]
            if len(idle):
                self._sampler.update(idle, np.zeros(len(idle)))  # No TD error of their own will ever come.
        vars(batch)["weights"] = weights  # Nobody else has this batch, and `replace` is slow.
        return batch

    def latest(self, count: int) -> Batch:
        """Returns the newest `count` transitions, oldest first."""
        _, end = self.window
        return self.read(np.arange(end - count, end))

    def read(
        self,
        numbers: np.ndarray,
        n_step: int = 1,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
    ) -> Batch:
        """Returns the transitions with these `numbers`. The other arguments are as for `sample`."""
        first, end = self.window
        numbers = np.asarray(numbers)
        lowest, highest = extremes(numbers) if len(numbers) else (end, end)
        if not first <= lowest <= highest < end:
            raise Refused(
                f"The replay holds the {end - first:,} transitions from {first:,} on, and no others."
            )
        if n_step > 1 and gamma is None:
            raise Refused(f"n_step={n_step} needs gamma, to discount the rewards with.")
        batch = self.store.read(numbers, n_step, 1.0 if gamma is None else gamma)
        if hindsight:
            batch = self._relabeller.relabel(batch, hindsight)
        return self.convert(batch)

    def beginning(self) -> np.ndarray:
        """Returns the envs whose next step is an episode's first."""
        return self.store.beginning()

    def beat(self) -> None:
        """Gives a sign of life, for code that reads much of the replay at once."""
        self.store.beat()

    def prioritize(self, batch: Batch, errors: Any) -> None:
        """Sets the priorities of a sampled `batch` from its TD `errors`."""
        self._prioritized().update(batch.numbers, as_array(errors).reshape(batch.numbers.shape))

    def refresh_highest_priority(self) -> None:
        """Gives new transitions the highest priority that any has now, in place of the highest so far."""
        self._prioritized().refresh_highest()

    def attach(self, **columns: Any) -> None:
        """Gives the values of `columns` for the envs' next step, by name, with one row for each env."""
        self.attached |= {name: as_array(value).copy() for name, value in columns.items()}

    def save(self) -> State:
        sampler = {"rng": self._rng.bit_generator.state, "attached": self.attached, **self._sampler.save()}
        return {"replay": self.store.save(), "sampler": sampler}

    def _prioritized(self) -> Prioritized:
        if not isinstance(self._sampler, Prioritized):
            raise Refused("This replay has no priorities. Ask for them with priorities=(alpha, beta).")
        return self._sampler

    @cached_property
    def _relabeller(self) -> Relabeller:
        if self._config.train.overlap:
            raise Refused(
                "Hindsight asks the env for rewards between its steps, so it takes no train.overlap."
            )
        return Relabeller(self.store, self._pool, self._rng, self._config.env)


def as_array(value: Any) -> np.ndarray:
    """Returns the value as a NumPy array. It may be a tensor, on any device."""
    if hasattr(value, "requires_grad"):
        return value.numpy(force=True)
    return np.asarray(value)
