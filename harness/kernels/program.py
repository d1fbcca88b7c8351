"""A list of kernels with their arrays, put together once and then run in one call."""

import ctypes
import math
import struct
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from harness.kernels import library
from harness.kernels.library import CHUNK
from harness.util.units import round_up

ALIGNMENT = 64  # as torch's own
# A product's task, as whole tiles and panels. Smaller ones would copy panels more often, or waste claims.
TASK_ROWS, LEAST_TASK_ROWS, PANEL_COLUMNS = 240, 48, 32
LEAST_TASK_PRODUCTS, ENOUGH_TASKS, MOST_TASKS = 2**18, 8, 32
# A long product's parts decide how it rounds, so they follow from its shape alone.
MOST_PARTS, LEAST_PART_INNER, PANEL_DEPTH = 16, 512, 256


class Memory:
    """Buffers for programs that never run at the same time. Each takes them in turn from the first."""

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}

    def take(self, place: int, size: int) -> np.ndarray:
        if place not in self._buffers or len(self._buffers[place]) < size:
            self._buffers[place] = aligned(np.zeros(size + ALIGNMENT, np.uint8))
        return self._buffers[place][:size]


class Program:
    def __init__(self, memory: Memory | None = None) -> None:
        self.products = 0  # how many multiplications a run takes
        self._run = library.load().run
        self._memory, self._taken = memory or Memory(), 0
        self._words: list[int] = []
        self._steps: list[tuple[int, int, int]] = []
        self._kept: dict[int, np.ndarray] = {}
        self._bound: dict[int, np.ndarray] = {}
        self._tables: dict[object, np.ndarray] = {}
        self._places: dict[int, np.ndarray] = {}

    def empty(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        self._taken += 1
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self._memory.take(self._taken, size).view(dtype).reshape(shape)

    def placeholder(self, *shape: int) -> np.ndarray:
        """Stands for a large input that `bind` gives later. It has no memory, so it must never be read."""
        strides = [4 * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return np.lib.stride_tricks.as_strided(np.empty(1, np.float32), shape, strides)

    def bind(self, placeholder: np.ndarray, array: np.ndarray) -> None:
        if array.shape != placeholder.shape:
            raise ValueError(f"An input has the shape {array.shape}, and must have {placeholder.shape}.")
        if (key := id(placeholder)) not in self._places:
            self._places[key] = np.flatnonzero(self._arguments == placeholder.ctypes.data)
        self._bound[key] = array = np.ascontiguousarray(array, np.float32)
        self._arguments[self._places[key]] = array.ctypes.data

    def unbind(self) -> None:
        """Lets go of what was bound. Bind all again before the next run."""
        self._bound.clear()

    def add(self, kernel: str, *arguments: np.ndarray | float | None, tasks: int = 1) -> None:
        """The arguments are the fields of the kernel's struct. A float is a double there."""
        address = ctypes.cast(getattr(library.load(), kernel), ctypes.c_void_p).value
        self._steps.append((address or 0, len(self._words), tasks))
        for each in arguments:
            if isinstance(each, np.ndarray):
                self._kept[id(each)] = each
                self._words.append(each.ctypes.data)
            else:
                self._words += (
                    struct.unpack("q", struct.pack("d", each)) if type(each) is float else [int(each or 0)]
                )

    def add_each(self, kernel: str, count: int, *arguments: np.ndarray | float | None) -> None:
        """For a kernel that takes each of `count` numbers by itself."""
        self.add(kernel, *arguments, tasks=chunks(count))

    def product(
        self,
        a: np.ndarray,
        b: np.ndarray,
        c: np.ndarray,
        bias: np.ndarray | None = None,
        *,
        adds: bool = False,
    ) -> None:
        """c = bias + a b, or c += a b. The last axis of `c` is dense, and its others are the first of `a`."""
        operands = self._operands(a, b, c, bias, adds)
        shape, tasks = _task_shape(*operands[-3:])
        self.add("product", *operands, *shape, tasks=tasks)

    def long_product(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
        """c = a b, for a small, dense `c`. Each task takes a part of the inner axis."""
        part_inner = round_up(max(-(-len(b) // MOST_PARTS), LEAST_PART_INNER), PANEL_DEPTH)
        parts = self.empty(-(-len(b) // part_inner), *c.shape)
        operands = self._operands(a, b, parts[0], None, False)
        rows, columns = operands[-3], operands[-1]
        blocks = -(-rows // (task_rows := round_up(-(-rows // max(1, round(rows / TASK_ROWS))), 6)))
        self.add(
            "parted_product", part_inner, blocks, *operands, task_rows, columns, tasks=len(parts) * blocks
        )
        self.column_sums(parts.reshape(len(parts), -1), c)

    def add_products(self, a: np.ndarray, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """c += a b for each (b, c) in turn. The c's may overlap, but not across their first axis."""
        entry_rows = math.prod(a.shape[1:-1])
        entries = max(1, min(round(TASK_ROWS / entry_rows), len(a) // ENOUGH_TASKS))
        operands = [
            (*self._operands(a, b, c, None, True), entries * entry_rows, b.shape[1]) for b, c in pairs
        ]
        self.add("products", len(pairs), *chain.from_iterable(operands), tasks=-(-len(a) // entries))

    def copy(self, source: np.ndarray, target: np.ndarray, limit: float = math.inf) -> None:
        """Of a matrix, into one with dense rows, and clamped to `limit` on either side."""
        self.add("copy", source, *steps(source), target, steps(target)[0], *target.shape, limit)

    def column_sums(self, matrix: np.ndarray, sums: np.ndarray) -> None:
        self.add("column_sums", matrix, steps(matrix)[0], *matrix.shape, sums)

    def run(self) -> None:
        self._run(self.address)

    @cached_property
    def address(self) -> ctypes.c_void_p:
        """Of its steps. Nothing can be added afterwards."""
        start = self._arguments.ctypes.data
        rows = [(kernel, start + 8 * first, tasks) for kernel, first, tasks in self._steps]
        return np.array([*rows, (0, 0, 0)], np.int64).ctypes.data_as(ctypes.c_void_p)

    @cached_property
    def _arguments(self) -> np.ndarray:
        return np.array(self._words, np.int64)

    def _operands(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, bias: np.ndarray | None, adds: bool
    ) -> tuple[Any, ...]:
        """A `struct product`, but for the shape of its tasks."""
        axes, (inner, columns) = c.ndim - 1, b.shape
        a_rows, a_inner = self._table(a, slice(axes)), self._table(a, slice(axes, None))
        c_rows, rows = self._table(c, slice(axes)), len(a_rows)
        assert (len(c_rows), len(a_inner), c.shape[-1]) == (rows, inner, columns)
        assert c.strides[-1] == 4 or columns == 1
        self.products += rows * inner * columns
        return a, a_rows, a_inner, b, *steps(b), c, c_rows, bias, adds, rows, inner, columns

    def _table(self, array: np.ndarray, axes: slice) -> np.ndarray:
        """The offset of each entry along these axes."""
        if (key := (array.shape[axes], steps(array)[axes])) not in self._tables:
            offsets = np.zeros(1, np.int64)
            for size, step in zip(*key, strict=True):
                offsets = (offsets[:, None] + np.arange(size) * step).ravel()
            self._tables[key] = offsets
        return self._tables[key]


def aligned(block: np.ndarray) -> np.ndarray:
    """These bytes, less up to ALIGNMENT at their start."""
    return block[-block.ctypes.data % ALIGNMENT :]


def steps(array: np.ndarray) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def chunks(count: int) -> int:
    return -(-count // CHUNK)


def _task_shape(rows: int, inner: int, columns: int) -> tuple[tuple[int, int], int]:
    """A task's rows and columns, and the number of tasks."""
    blocks = max(
        round(rows / TASK_ROWS),
        min(rows // LEAST_TASK_ROWS, ENOUGH_TASKS * PANEL_COLUMNS // round_up(columns, PANEL_COLUMNS)),
        1,
    )
    blocks = max(1, min(blocks, rows * inner * columns // LEAST_TASK_PRODUCTS))
    task_rows = round_up(-(-rows // blocks), 6)
    least_columns = max(-(-LEAST_TASK_PRODUCTS // (task_rows * inner)), columns * blocks // MOST_TASKS)
    task_columns = round_up(min(least_columns, columns), PANEL_COLUMNS)
    return (task_rows, task_columns), -(-rows // task_rows) * -(-columns // task_columns)
