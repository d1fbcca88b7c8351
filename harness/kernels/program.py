"""A list of kernels with their arrays, put together once and then run in one call."""

import ctypes
import math
import struct
from functools import cached_property
from typing import Any

import numpy as np

from harness.kernels import library
from harness.kernels.library import CHUNK
from harness.util.units import round_up

ALIGNMENT = 64  # as torch's own
WORD_BYTES = 8  # of each field of a kernel's struct
FLOAT_BYTES = 4

# A product's task is whole tiles and panels. Smaller ones would copy panels more often, or waste claims.
TILE_ROWS = 6
PANEL_COLUMNS = 32
TASK_ROWS = 240
LEAST_TASK_ROWS = 48
LEAST_TASK_PRODUCTS = 2**18
ENOUGH_TASKS = 8
MOST_TASKS = 32

# A long product's parts decide how it rounds, so they follow from its shape alone.
MOST_PARTS = 16
LEAST_PART_INNER = 512
PANEL_DEPTH = 256

Argument = np.ndarray | float | None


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
        self._memory = memory or Memory()
        self._buffers_taken = 0
        self._words: list[int] = []  # the fields of all the kernels' structs
        self._steps: list[tuple[int, int, int]] = []  # a kernel's address, its first word, and its tasks
        # The words hold only addresses, so these keep the arrays alive.
        self._kept: dict[int, np.ndarray] = {}
        self._bound: dict[int, np.ndarray] = {}
        self._tables: dict[object, np.ndarray] = {}
        self._places: dict[int, np.ndarray] = {}  # for each placeholder, the words that point to it

    def empty(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        """Returns an array in the program's memory."""
        self._buffers_taken += 1
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self._memory.take(self._buffers_taken, size).view(dtype).reshape(shape)

    def placeholder(self, *shape: int) -> np.ndarray:
        """Stands for a large input that `bind` gives later. It has no memory, so it must never be read."""
        strides = [FLOAT_BYTES * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return np.lib.stride_tricks.as_strided(np.empty(1, np.float32), shape, strides)

    def bind(self, placeholder: np.ndarray, array: np.ndarray) -> None:
        """Makes the kernels use this array wherever they were given the placeholder."""
        if array.shape != placeholder.shape:
            raise ValueError(f"An input has the shape {array.shape}, and must have {placeholder.shape}.")
        key = id(placeholder)
        if key not in self._places:
            self._places[key] = np.flatnonzero(self._arguments == placeholder.ctypes.data)
        array = np.ascontiguousarray(array, np.float32)
        self._bound[key] = array
        self._arguments[self._places[key]] = array.ctypes.data

    def unbind(self) -> None:
        """Lets go of what was bound. Bind all again before the next run."""
        self._bound.clear()

    def add(self, kernel: str, *arguments: Argument, tasks: int = 1) -> None:
        """Appends a kernel. The arguments are the fields of its struct.

        There an array is a pointer, None is a null pointer, any float is a double, and an integer is an i64.
        """
        words = [_as_word(each) for each in arguments]
        address = ctypes.cast(getattr(library.load(), kernel), ctypes.c_void_p).value
        self._steps.append((address or 0, len(self._words), tasks))
        self._words += words
        for each in arguments:
            if isinstance(each, np.ndarray):
                self._kept[id(each)] = each

    def add_each(self, kernel: str, count: int, *arguments: Argument) -> None:
        """Appends a kernel that takes each of `count` numbers by itself."""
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
        """Appends c = bias + a b, or c += a b.

        The last axis of `c` is dense, and its others are the first axes of `a`.
        """
        operands = self._operands(a, b, c, bias, adds)
        rows, inner, columns = operands[-3:]
        task_rows, task_columns = _task_shape(rows, inner, columns)
        tasks = _divide_up(rows, task_rows) * _divide_up(columns, task_columns)
        self.add("product", *operands, task_rows, task_columns, tasks=tasks)

    def long_product(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
        """Appends c = a b, for a small, dense `c`. Each task takes a part of the inner axis."""
        part_inner = round_up(max(_divide_up(len(b), MOST_PARTS), LEAST_PART_INNER), PANEL_DEPTH)
        parts = self.empty(_divide_up(len(b), part_inner), *c.shape)
        operands = self._operands(a, b, parts[0], None, False)
        rows, _, columns = operands[-3:]
        wanted_blocks = max(1, round(rows / TASK_ROWS))
        task_rows = round_up(_divide_up(rows, wanted_blocks), TILE_ROWS)
        blocks = _divide_up(rows, task_rows)
        tasks = len(parts) * blocks
        self.add("parted_product", part_inner, blocks, *operands, task_rows, columns, tasks=tasks)
        self.column_sums(parts.reshape(len(parts), -1), c)

    def add_products(self, a: np.ndarray, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """Appends c += a b for each (b, c) in turn. The c's may overlap, but not across their first axis."""
        entry_rows = math.prod(a.shape[1:-1])
        task_entries = max(1, min(round(TASK_ROWS / entry_rows), len(a) // ENOUGH_TASKS))
        structs: list[Argument] = []
        for b, c in pairs:
            structs += self._operands(a, b, c, None, True)
            structs += [task_entries * entry_rows, b.shape[1]]
        self.add("products", len(pairs), *structs, tasks=_divide_up(len(a), task_entries))

    def copy(self, source: np.ndarray, target: np.ndarray, limit: float = math.inf) -> None:
        """Appends a copy of a matrix into one with dense rows, clamped to `limit` on either side."""
        self.add("copy", source, *steps(source), target, steps(target)[0], *target.shape, limit)

    def column_sums(self, matrix: np.ndarray, sums: np.ndarray) -> None:
        self.add("column_sums", matrix, steps(matrix)[0], *matrix.shape, sums)

    def run(self) -> None:
        self._run(self.address)

    @cached_property
    def address(self) -> ctypes.c_void_p:
        """Returns the address of the program's steps. Nothing can be added afterwards."""
        start = self._arguments.ctypes.data
        rows = [(kernel, start + WORD_BYTES * first, tasks) for kernel, first, tasks in self._steps]
        rows.append((0, 0, 0))  # A step with no kernel ends the program.
        return np.array(rows, np.int64).ctypes.data_as(ctypes.c_void_p)

    @cached_property
    def _arguments(self) -> np.ndarray:
        return np.array(self._words, np.int64)

    def _operands(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, bias: np.ndarray | None, adds: bool
    ) -> tuple[Any, ...]:
        """Returns the fields of a `struct product`, but for the shape of its tasks."""
        row_axes = c.ndim - 1
        a_rows = self._table(a, slice(row_axes))
        a_inner = self._table(a, slice(row_axes, None))
        c_rows = self._table(c, slice(row_axes))
        rows = len(a_rows)
        inner, columns = b.shape
        assert (len(c_rows), len(a_inner), c.shape[-1]) == (rows, inner, columns)
        assert c.strides[-1] == FLOAT_BYTES or columns == 1
        self.products += rows * inner * columns
        return a, a_rows, a_inner, b, *steps(b), c, c_rows, bias, adds, rows, inner, columns

    def _table(self, array: np.ndarray, axes: slice) -> np.ndarray:
        """Returns the offset of each entry along these axes."""
        key = array.shape[axes], steps(array)[axes]
        if key not in self._tables:
            offsets = np.zeros(1, np.int64)
            for size, step in zip(*key, strict=True):
                offsets = (offsets[:, None] + np.arange(size) * step).ravel()
            self._tables[key] = offsets
        return self._tables[key]


def aligned(block: np.ndarray) -> np.ndarray:
    """Returns these bytes from their first aligned address on."""
    return block[-block.ctypes.data % ALIGNMENT :]


def steps(array: np.ndarray) -> tuple[int, ...]:
    """Returns the array's strides in entries, and not in bytes."""
    return tuple(stride // array.itemsize for stride in array.strides)


def chunks(count: int) -> int:
    """Returns how many tasks share this many numbers."""
    return _divide_up(count, CHUNK)


def _divide_up(total: int, divisor: int) -> int:
    return -(-total // divisor)


def _as_word(argument: Argument) -> int:
    if argument is None:
        return 0
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, int | np.integer | np.bool_):
        return int(argument)
    if isinstance(argument, float | np.floating):
        return struct.unpack("q", struct.pack("d", argument))[0]
    raise TypeError(f"A kernel takes arrays, floats, integers and None, and not a {type(argument).__name__}.")


def _task_shape(rows: int, inner: int, columns: int) -> tuple[int, int]:
    """Returns the rows and the columns of one task of a product."""
    panels = _divide_up(columns, PANEL_COLUMNS)
    blocks_for_enough_tasks = min(rows // LEAST_TASK_ROWS, ENOUGH_TASKS // panels)
    blocks = max(round(rows / TASK_ROWS), blocks_for_enough_tasks, 1)
    blocks = max(1, min(blocks, rows * inner * columns // LEAST_TASK_PRODUCTS))
    task_rows = round_up(_divide_up(rows, blocks), TILE_ROWS)
    least_columns = max(_divide_up(LEAST_TASK_PRODUCTS, task_rows * inner), columns * blocks // MOST_TASKS)
    return task_rows, round_up(min(least_columns, columns), PANEL_COLUMNS)
