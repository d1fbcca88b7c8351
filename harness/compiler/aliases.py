"""Finds an argument that shares memory with what a program writes.

A program works on copies of its arguments, so it would not see that write, where torch does.
"""

import ctypes
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from harness.compiler import places
from harness.compiler.recorder import TYPES


class Written:
    """The tensors of the state that a program writes."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = list({id(each): each for each in tensors}.values())
        bounds = sorted(map(_bounds, self.tensors))
        self._starts = [start for start, _ in bounds]
        self._ends = list(accumulate((end for _, end in bounds), max))  # of all that start no later

    def overlaps(self, given: Sequence[Any], starts: Sequence[int]) -> bool:
        """Says whether any of these arguments may lie in their memory. `start_if_dense` gives the starts."""
        for each, start in zip(given, starts, strict=True):
            if start:
                end = start + each.nbytes
            else:
                start, end = _bounds(each)
            before_end = bisect_left(self._starts, end)
            if before_end and self._ends[before_end - 1] > start and end > start:
                return True
        return False


def start_if_dense(value: Any) -> int:
    """Returns the address of a dense tensor or array, or else 0. NumPy's own ways take longer."""
    if type(value) is not np.ndarray:
        return value.data_ptr() if value.is_contiguous() and not value.is_neg() else 0
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(value))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is strided, read-only or empty.
        return 0


def has_second_name(number: int, given: Sequence[Any], states: Sequence[Tensor]) -> bool:
    """Says whether the argument of this number may share memory with another, or with the state."""
    readable = [each for each in states if places.has_memory(each) and each.dtype in TYPES]
    others = [*given[:number], *given[number + 1 :], *readable]
    start, end = _bounds(given[number])
    return any(
        max(start, other_start) < min(end, other_end) for other_start, other_end in map(_bounds, others)
    )


def is_on_cpu(value: Any) -> bool:
    return type(value) is np.ndarray or value.is_cpu


def as_array(value: Any) -> np.ndarray:
    return value if type(value) is np.ndarray else value.numpy(force=True)


def _bounds(value: Any) -> tuple[int, int]:
    """Returns the first address of an array or a tensor, and the one after its last.

    CUDA gives a GPU's memory addresses that the CPU's does not have.
    """
    if type(value) is np.ndarray:
        return byte_bounds(value) if value.size else (0, 0)
    if not value.numel():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize
