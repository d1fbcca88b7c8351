"""Takes a call's arguments apart, and puts them together again round other values."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.compiler.places import CONSTANTS, NUMBERS


class Arguments:
    """The leaves of a call's arguments by their kinds, and in `signature` all else about them."""

    __slots__ = ("classes", "data", "key", "numbers", "objects", "signature")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.data: list[Tensor | np.ndarray] = []
        self.numbers: list[Any] = []
        self.objects: list[Any] = []  # They are searched for state, as `self` is.
        self.classes: list[type] = []  # of the containers. The function may call their methods.
        marks: list[Any] = [
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch._C._is_any_autocast_enabled() and tuple(map(torch.is_autocast_enabled, ("cpu", "cuda"))),
            torch.get_default_dtype(),
            len(args),
        ]
        self._add(args, marks)
        if kwargs:
            marks += kwargs
            self._add(kwargs.values(), marks)
        self.signature = tuple(marks)
        self.key = self.signature, *map(id, self.objects)

    def _add(self, values: Iterable[Any], marks: list[Any]) -> None:
        for value in values:
            kind: Any = type(value)
            if kind is np.ndarray or (kind is Tensor and value.is_cpu and not value.requires_grad):
                self.data.append(value)
                marks.append((value.shape, value.dtype))
            elif kind is Tensor and is_data(value):
                self.data.append(value)
                marks.append((value.shape, value.dtype, value.requires_grad, value.device))
            elif _is_object(kind):
                self.objects.append(value)
                marks.append(object)
            elif kind in NUMBERS:
                self.numbers.append(value)
                marks.append(kind)
            elif issubclass(kind, CONSTANTS):
                marks.append((kind, value))
            else:
                items = items_of(value)
                assert items is not None
                marks.append((kind, *items))
                self.classes.append(kind)
                self._add(items.values(), marks)


@lru_cache(maxsize=256)
def _is_object(kind: Any) -> bool:
    """Says whether an argument of this class is state: no constant, and no container of arguments."""
    return not (issubclass(kind, CONSTANTS) or _is_sequence(kind) or kind is dict or _is_frozen(kind))


def is_data(value: Any) -> bool:
    """Says whether an argument is values for this one call. A tensor that can learn is state."""
    kind = type(value)
    return kind is np.ndarray or (kind is Tensor and not (value.requires_grad and value.is_leaf))


def items_of(value: Any) -> dict[Any, Any] | None:
    """Returns what a tuple, a list, a dict or a frozen dataclass holds, or None for anything else."""
    kind = type(value)
    if kind is dict:
        return value
    if _is_sequence(kind):
        return dict(enumerate(value))
    return vars(value) if _is_frozen(kind) else None


def container(kind: type, keys: Iterable[Any], values: list[Any]) -> Any:
    """Makes a container of which `items_of` gives these keys and values."""
    if kind is dict:
        return dict(zip(keys, values, strict=True))
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(values)
    made: Any = object.__new__(kind)
    vars(made).update(zip(keys, values, strict=True))
    return made


def rebuilt(value: Any, change: Callable[[Any], Any], made: list[Any]) -> Any:
    """Returns the value with each leaf as `change` makes it. `made` gets each new container."""
    items = items_of(value)
    if items is None:
        return change(value)
    made.append(container(type(value), items, [rebuilt(each, change, made) for each in items.values()]))
    return made[-1]


def as_tensor(array: np.ndarray) -> Tensor:
    """Shares the array's memory, unless torch cannot take it as it is."""
    return torch.from_numpy(np.require(array, requirements=["W", "C"]))


def _is_sequence(kind: type) -> bool:
    if kind is list or kind is tuple or kind is torch.Size:
        return True
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or kind.__module__ == "torch.return_types")


def _is_frozen(kind: Any) -> bool:
    """Says whether this is a frozen dataclass whose objects have a dict."""
    return (
        bool(kind.__dictoffset__)
        and hasattr(kind, "__dataclass_params__")
        and kind.__dataclass_params__.frozen
    )
