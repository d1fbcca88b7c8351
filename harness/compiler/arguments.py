"""Takes a call's arguments apart, and puts them together again round other values."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.compiler.places import CONSTANTS, NUMBERS


class Arguments:
    """The leaves of a call's arguments by their kinds, and in `signature` all else about them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.data: list[Tensor | np.ndarray] = []
        self.numbers: list[Any] = []
        self.objects: list[Any] = []  # They are searched for state, as `self` is.
        self.classes: list[type] = []  # of the containers. The function may call their methods.
        self._marks: list[Any] = [torch.is_grad_enabled(), torch.get_default_dtype(), len(args), *kwargs]
        self._marks += torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        for each in (*args, *kwargs.values()):
            self._add(each)
        self.signature = tuple(self._marks)
        self.key = self.signature, *map(id, self.objects)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind is np.ndarray or (kind is Tensor and value.is_cpu and not value.requires_grad):
            self.data.append(value)
            self._marks.append((value.shape, value.dtype))
        elif is_data(value):
            self.data.append(value)
            self._marks.append((value.shape, value.dtype, value.requires_grad, value.device))
        elif kind in NUMBERS:
            self.numbers.append(value)
            self._marks.append(kind)
        elif issubclass(kind, CONSTANTS):
            self._marks.append((kind, value))
        else:
            items = items_of(value)
            if items is None:
                self.objects.append(value)
                self._marks.append(object)
                return
            self._marks.append((kind, *items))
            self.classes.append(kind)
            for each in items.values():
                self._add(each)


def is_data(value: Any) -> bool:
    """Says whether an argument is values for this one call. A tensor that can learn is state."""
    kind = type(value)
    return kind is np.ndarray or (kind is Tensor and not (value.requires_grad and value.is_leaf))


def items_of(value: Any) -> dict[Any, Any] | None:
    """Returns what a tuple, a list, a dict or a frozen dataclass holds, or None for anything else."""
    kind = type(value)
    if kind is dict:
        return value
    if kind is list or kind is tuple or (issubclass(kind, tuple) and _is_record(kind)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return getattr(value, "__dict__", None)
    return None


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


def _is_record(kind: type) -> bool:
    return hasattr(kind, "_fields") or kind is torch.Size or kind.__module__ == "torch.return_types"
