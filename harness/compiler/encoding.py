"""Writes a blueprint as JSON and reads it back, with no pickle and no import.

It goes by the fields of the compiler's own dataclasses, so a new kind of step needs no code here.
Each value is one row of a table, which names its parts by their rows. So what was shared stays shared.
"""

import base64
import dataclasses
import enum
import json
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness.compiler.places import MISSING
from harness.kernels.program import ALIGNMENT, aligned

SEQUENCES = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}


class NotStored(Exception):
    """Another process could not be sure to mean the same by a value. The message names that value."""


def name_of(value: Any) -> tuple[str, str]:
    """Returns the module and the name under which `named` finds this class or function."""
    module = getattr(value, "__module__", None)
    for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        if isinstance(module, str) and isinstance(name, str) and named(module, name) is value:
            return module, name
    raise NotStored(f"{getattr(value, '__qualname__', type(value).__name__)} has no name in a module")


def named(module: str, name: str) -> Any:
    """Returns what a module that is already imported has under this dotted name, or None."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def encode(value: Any) -> bytes:
    table = _Table()
    try:
        table.add(value)
    except RecursionError:
        raise NotStored("it works out a number in too many steps") from None
    return json.dumps(table.rows, separators=(",", ":")).encode()


def decode(content: bytes) -> Any:
    """Returns the value. Raises NotStored if it names something that this process lacks."""
    values: list[Any] = []
    for row in json.loads(content):
        if type(row) is list:
            values.append(_from_row(row[0], row[1:], values))
        else:
            values.append(row)
    return values[-1]


class _Table:
    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[int, tuple[int, Any]] = {}  # by each value's id, which it keeps from another

    def add(self, value: Any) -> int:
        """Returns the number of the value's row."""
        if id(value) not in self._numbers:
            self.rows.append(self._row(value))
            self._numbers[id(value)] = len(self.rows) - 1, value
        return self._numbers[id(value)][0]

    def _row(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind in SEQUENCES.values():
            return [kind.__name__, *map(self.add, value)]
        if dataclasses.is_dataclass(kind) and kind.__module__.startswith("harness.compiler."):
            fields = [getattr(value, each.name) for each in dataclasses.fields(kind)]
            return ["made", self.add(kind), *map(self.add, fields)]
        if kind is dict:
            return ["dict", *map(self.add, value.items())]
        if isinstance(value, enum.Enum) and kind.__members__.get(value.name) is value:
            return ["member", self.add(kind), value.name]
        return _leaf(value)


def _leaf(value: Any) -> list[Any]:
    kind = type(value)
    if value is MISSING:
        return ["missing"]
    if kind is float:
        return ["float", struct.pack("<d", value).hex()]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is range:
        return ["range", value.start, value.stop, value.step]
    if kind is torch.dtype:
        return ["named", *str(value).split(".")]
    if kind is torch.device:
        return ["device", str(value)]
    if isinstance(value, np.dtype) and value.kind in "biuf":
        return ["dtype", value.name]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return ["scalar", value.dtype.name, value.tobytes().hex()]
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return ["array", value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()]
    return ["named", *name_of(value)]


def _from_row(tag: str, parts: list[Any], values: list[Any]) -> Any:
    if tag in SEQUENCES:
        return SEQUENCES[tag](map(values.__getitem__, parts))
    if tag == "made":
        kind, *fields = map(values.__getitem__, parts)
        made = object.__new__(kind)
        for field, value in zip(dataclasses.fields(kind), fields, strict=True):
            object.__setattr__(made, field.name, value)
        return made
    if tag == "dict":
        return dict(map(values.__getitem__, parts))
    if tag == "member":
        return _required(values[parts[0]].__members__.get(parts[1]))
    return _LEAVES[tag](*parts)


def _array(dtype: str, shape: list[int], text: str) -> np.ndarray:
    content = np.frombuffer(base64.b64decode(text), np.uint8)
    memory = aligned(np.zeros(len(content) + ALIGNMENT, np.uint8))[: len(content)]
    memory[:] = content
    return memory.view(dtype).reshape(shape)


def _required(found: Any) -> Any:
    if found is None:
        raise NotStored("this process lacks a class that it names")
    return found


_LEAVES: dict[str, Callable[..., Any]] = {
    "missing": lambda: MISSING,
    "float": lambda text: struct.unpack("<d", bytes.fromhex(text))[0],
    "bytes": bytes.fromhex,
    "range": range,
    "device": torch.device,
    "dtype": np.dtype,
    "scalar": lambda dtype, text: np.frombuffer(bytes.fromhex(text), dtype)[0],
    "array": _array,
    "named": lambda module, name: _required(named(module, name)),
}
