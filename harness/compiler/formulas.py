"""What Python works out round a run of the kernels. Each is plain data, so that a program can be stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from harness.compiler import arguments
from harness.compiler.places import Search

Formula = Callable[[Sequence[Any]], Any]  # It takes the values of all the followed numbers.


@dataclass(frozen=True)
class Fixed:
    """A formula or a maker that always gives the same."""

    value: Any

    def __call__(self, _: Any) -> Any:
        return self.value


@dataclass(frozen=True)
class Read:
    """A followed number, or with `entry` one of a followed tuple."""

    place: int
    entry: int | None = None

    def __call__(self, numbers: Sequence[Any]) -> Any:
        return numbers[self.place] if self.entry is None else numbers[self.place][self.entry]


@dataclass(frozen=True)
class Applied:
    operation: Callable[..., Any]  # an operator, or `type`
    operands: tuple[Formula, ...]

    def __call__(self, numbers: Sequence[Any]) -> Any:
        return self.operation(*[each(numbers) for each in self.operands])


@dataclass(slots=True)
class Run:
    """What one call's values are made from."""

    numbers: Sequence[Any]
    search: Search
    tensors: list[Tensor]  # a new copy of each result
    items: list[np.ndarray]


Maker = Callable[[Run], Any]


@dataclass(frozen=True)
class NumberMaker:
    formula: Formula

    def __call__(self, run: Run) -> Any:
        return self.formula(run.numbers)


@dataclass(frozen=True)
class ItemMaker:
    number: int

    def __call__(self, run: Run) -> Any:
        return run.items[self.number].item()


@dataclass(frozen=True)
class TensorMaker:
    number: int

    def __call__(self, run: Run) -> Tensor:
        return run.tensors[self.number]


@dataclass(frozen=True)
class ObjectMaker:
    """Gives an object that the state already has."""

    number: int

    def __call__(self, run: Run) -> Any:
        return run.search.objects[self.number][1]


@dataclass(frozen=True)
class ContainerMaker:
    kind: type
    keys: tuple[Any, ...]
    makers: tuple[Maker, ...]

    def __call__(self, run: Run) -> Any:
        return arguments.container(self.kind, self.keys, [each(run) for each in self.makers])
