"""Tensors as C sees them: the types, the literals, and strided views of flat arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.uint16: "uint16_t",
    torch.uint32: "uint32_t",
    torch.uint64: "uint64_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "float",  # C99 has no halves, so these are floats that are rounded to halves.
    torch.float32: "float",
    torch.float64: "double",
}


class NoC(Exception):
    """An operation cannot be written in C. The text says which use of it, unless it is every use."""


@dataclass(frozen=True)
class Block:
    """The part of a C array that holds one tensor's entries."""

    array: str
    start: int
    size: int


@dataclass(frozen=True)
class Array:
    """A view of a block. Its strides and its offset count entries, as torch's do."""

    block: Block
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def at(self, indices: Sequence[str]) -> str:
        """Returns the C expression for one entry."""
        terms = []
        for index, size, stride in zip(indices, self.shape, self.strides, strict=True):
            if size > 1 and stride and index != "0":
                terms.append(index if stride == 1 else f"{index} * {stride}")
        first = self.block.start + self.offset
        if first or not terms:
            terms.insert(0, str(first))
        return f"{self.block.array}[{' + '.join(terms)}]"

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Array":
        """Returns what one of torch's views makes of this. Torch works it out on a tensor with no data."""
        storage = torch.empty(self.block.size, device="meta")
        found = view(storage.as_strided(self.shape, self.strides, self.offset))
        offset = int(found.storage_offset())
        return replace(self, shape=tuple(found.shape), strides=found.stride(), offset=offset)

    def expand(self, shape: Sequence[int]) -> "Array":
        return self.viewed(lambda tensor: tensor.expand(shape))

    def narrow(self, axis: int, start: int, length: int) -> "Array":
        return self.viewed(lambda tensor: tensor.narrow(axis, start, length))

    def movedim(self, source: Any, destination: Any) -> "Array":
        return self.viewed(lambda tensor: tensor.movedim(source, destination))

    def view(self, shape: Sequence[int]) -> "Array":
        return self.viewed(lambda tensor: tensor.view(shape))

    def is_contiguous(self) -> bool:
        wanted = row_major(self.shape)
        return all(size == 1 or self.strides[axis] == wanted[axis] for axis, size in enumerate(self.shape))


def without_data(values: Any) -> Any:
    """Replaces each array and tensor with one from which torch can tell a result's shape and type."""
    kinds = (Array, torch.Tensor)
    return tree_map_only(kinds, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), values)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a tensor whose last axis varies fastest."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def c_type(dtype: torch.dtype) -> str:
    if dtype not in C_TYPES:
        raise NoC(f"with {dtype}")
    return C_TYPES[dtype]


def literal(number: float, dtype: torch.dtype) -> str:
    """Returns a number in C, exactly. Floats are hexadecimal, so that no compiler has to round them."""
    if not dtype.is_floating_point:
        if number == -(2**63):
            return "INT64_MIN"
        return f"{int(number)}u" if number >= 2**63 else str(int(number))
    if math.isnan(number):
        return converted("NAN", torch.float32, dtype)
    if math.isinf(number):
        return converted("INFINITY" if number > 0 else "-INFINITY", torch.float32, dtype)
    digits, exponent = float(number).hex().split("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}{suffix(dtype)}"


def suffix(dtype: torch.dtype) -> str:
    """Returns what ends the literals and the math functions of a floating-point type."""
    return "" if dtype == torch.float64 else "f"


def converted(expression: str, source: torch.dtype, target: torch.dtype) -> str:
    """Returns an entry or a variable as another type."""
    if c_type(source) == c_type(target):
        return expression
    if target == torch.bool:
        return f"({expression} != 0)"
    if source.is_floating_point and not target.is_floating_point:
        # C leaves the cast undefined for a NaN, and for a number that the integer cannot hold.
        fits = f"fabs{suffix(source)}({expression}) < {literal(2.0**63, source)}"
        expression = f"({fits} ? (int64_t){expression} : INT64_MIN)"
    return f"({c_type(target)}){expression}"
