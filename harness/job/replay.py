"""The replay store as training code reads it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.errors import Refused
from harness.job.hindsight import Hindsight, Relabeller
from harness.replay.damage import Span
from harness.replay.layout import Field
from harness.replay.rows import extremes
from harness.replay.samplers import Prioritized, Uniform
from harness.replay.store import Batch, Store
from harness.util import seeds, trees
from harness.util.trees import State

if TYPE_CHECKING:
    from harness.job.core import Job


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
        self, run: "Job", store: Store, priorities: tuple[float, float] | None, saved: State | None
    ) -> None:
        self.capacity = store.layout.capacity
        self.convert: Callable[[Batch], Batch] = lambda batch: batch
        self.attached: dict[str, Any] = {}
        self._run, self._store = run, store
        self._rng = seeds.generator(run.seed, seeds.Stream.REPLAY)
        self._sampler = (
            Prioritized(self._rng, self.capacity, *priorities) if priorities else Uniform(self._rng)
        )
        self.heap_bytes_each = self._sampler.HEAP_BYTES_EACH
        if saved:
            self._rng.bit_generator.state, self.attached = saved["rng"], saved["attached"]
            self._sampler.load(saved)

    def __len__(self) -> int:
        first, end = self.window
        return end - first - self._store.lost.count(self.window)

    @property
    def window(self) -> Span:
        """The number of the oldest transition, and of the next to come."""
        return self._store.window

    def sample(
        self, size: int, n_step: int = 1, gamma: float | None = None, hindsight: Hindsight | None = None
    ) -> Batch:
        """At random, with replacement. With `n_step`, each reward is a sum discounted by `gamma`."""
        if not len(self):
            raise Refused("The replay is empty. Sample it once the envs have taken a step.")
        numbers, weights = self._sampler.draw(self.window, size)
        batch = self.read(numbers, n_step, gamma, hindsight)
        if self._store.has_idle and len(idle := numbers[batch.numbers != numbers]):
            self._sampler.update(idle, np.zeros(len(idle)))  # No error of their own will ever come.
        return replace(batch, weights=weights)

    def latest(self, count: int) -> Batch:
        """The newest transitions, oldest first."""
        return self.read(np.arange(self.window[1] - count, self.window[1]))

    def read(
        self,
        numbers: np.ndarray,
        n_step: int = 1,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
    ) -> Batch:
        first, end = self.window
        lowest, highest = extremes(numbers) if len(numbers := np.asarray(numbers)) else (end, end)
        if not first <= lowest <= highest < end:
            raise Refused(
                f"The replay holds the {end - first:,} transitions from {first:,} on, and no others."
            )
        if n_step > 1 and gamma is None:
            raise Refused(f"n_step={n_step} needs gamma, to discount the rewards with.")
        batch = self._store.read(numbers, n_step, 1.0 if gamma is None else gamma)
        return self.convert(self._relabeller.relabel(batch, hindsight) if hindsight else batch)

    def beginning(self) -> np.ndarray:
        """The envs whose next step is an episode's first."""
        return self._store.beginning()

    def prioritize(self, batch: Batch, errors: Any) -> None:
        """Sets a sample's priorities from its TD errors."""
        if not isinstance(self._sampler, Prioritized):
            raise Refused("This replay has no priorities. Ask for them with priorities=(alpha, beta).")
        self._sampler.update(batch.numbers, as_array(errors).reshape(batch.numbers.shape))

    def attach(self, **columns: Any) -> None:
        """The columns' values for the envs' next step, with one row for each env."""
        self.attached |= {name: as_array(value).copy() for name, value in columns.items()}

    def save(self) -> State:
        own = {"rng": self._rng.bit_generator.state, "attached": self.attached, **self._sampler.save()}
        return {"replay": self._store.save(), "sampler": own}

    @cached_property
    def _relabeller(self) -> Relabeller:
        config, pool = self._run.config, self._run.collector().pool
        if config.train.overlap:
            raise Refused(
                "Hindsight asks the env for rewards between its steps, so it takes no train.overlap."
            )
        return Relabeller(self._store, pool, self._rng, config.env)


def as_array(value: Any) -> np.ndarray:
    """Also of a tensor, wherever it is."""
    return value.numpy(force=True) if hasattr(value, "requires_grad") else np.asarray(value)
