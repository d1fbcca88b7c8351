"""A list of kernels with their arrays, put together once and then run in one call."""

import ctypes
import math
import struct
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from harness.kernels import library
from harness.kernels.library import CHUNK
from harness.util.units import round_up

ALIGNMENT = 64  # as torch's own
WORD_BYTES = 8  # of each field of a kernel's struct
FLOAT_BYTES = 4

# A product's task is whole runs and panels. Smaller ones would copy panels more often, or waste claims.
PANEL_COLUMNS = 64
TASK_COLUMNS = 128
TASK_ROWS = 240
LEAST_TASK_ROWS = 48
LEAST_TASK_PRODUCTS = 2**18
ENOUGH_TASKS = 8
MOST_TASKS = 32

# A long product's parts decide how it rounds, so they follow from its shape alone.
MOST_PARTS = 16
LEAST_PART_INNER = 512
PANEL_DEPTH = 256

RUN = 8  # numbers side by side, which the kernels load as one vector
MOST_THIN_ROWS = 4

Argument = np.ndarray | float | None


class Activation(IntEnum):
    """As in activations.h."""

    NONE = 0
    RELU = 1
    TANH = 2
    RELU_BACKWARD = 3
    TANH_BACKWARD = 4

    @property
    def is_backward(self) -> bool:
        return self in (Activation.RELU_BACKWARD, Activation.TANH_BACKWARD)


class Runs(IntEnum):
    """Along which axis a matrix has runs of numbers side by side, as in product.h."""

    NONE = 0
    INNER = 1
    ROWS = 2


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
        self._wholes: dict[int, int] = {}  # for some steps, a kernel that does all their tasks as one
        self._open_result: np.ndarray | None = None  # of the last step, if it can still take an activation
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
        self._open_result = None
        self._steps.append((_kernel_address(kernel), len(self._words), tasks))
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
        if a.ndim == 2 and _is_thin(a, b):
            self._thin_product(a, b, c, bias, adds=adds, is_transposed=False)
        elif a.ndim == 2 and _is_thin(b.T, a.T):
            self._thin_product(a, b, c, bias, adds=adds, is_transposed=True)
        else:
            operands = self._operands(a, b, c, bias, adds)
            rows, inner, columns = operands[-3:]
            task_rows, task_columns = _task_shape(rows, inner, columns)
            tasks = _divide_up(rows, task_rows) * _divide_up(columns, task_columns)
            self.add("product", *operands, task_rows, task_columns, tasks=tasks)
            self._wholes[len(self._steps) - 1] = _kernel_address("whole_product")
        self._open_result = c

    def activate(self, activation: Activation, values: np.ndarray, outputs: np.ndarray | None = None) -> None:
        """Appends an activation of dense values, in place. A product that has just made them does it too.

        A backward pass takes the gradients as `values`, and needs the activation's own `outputs`.
        """
        if not self.has_just_made(values):
            self.add_each("activation", values.size, activation, outputs, values, values.size)
            return
        _, first, _ = self._steps[-1]
        self._words[first : first + 2] = activation, _as_word(outputs)  # Each product's struct begins so.
        if outputs is not None:
            self._kept[id(outputs)] = outputs
        self._open_result = None

    def has_just_made(self, values: np.ndarray) -> bool:
        """Says whether these dense values are the result of the last step, a product with no activation."""
        made = self._open_result
        if made is None or not made.flags.c_contiguous:
            return False
        return made.ctypes.data == values.ctypes.data and made.size == values.size

    def long_product(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
        """Appends c = a b, for a small, dense `c`. Each task takes a part of the inner axis."""
        part_inner = round_up(max(_divide_up(len(b), MOST_PARTS), LEAST_PART_INNER), PANEL_DEPTH)
        parts = self.empty(_divide_up(len(b), part_inner), *c.shape)
        operands = self._operands(a, b, parts[0], None, False)
        rows, _, columns = operands[-3:]
        wanted_blocks = max(1, round(rows / TASK_ROWS))
        task_rows = round_up(_divide_up(rows, wanted_blocks), RUN)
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
        self._run(self._whole_address)

    @cached_property
    def address(self) -> ctypes.c_void_p:
        """Returns the address of the program's steps, for threads. Nothing can be added afterwards."""
        return self._lay_out(self._steps)

    @cached_property
    def _whole_address(self) -> ctypes.c_void_p:
        """Returns the address of the same steps for one thread, to which larger tasks are faster."""
        whole_steps = list(self._steps)
        for place, kernel in self._wholes.items():
            _, first, tasks = whole_steps[place]
            whole_steps[place] = kernel, first, min(tasks, 1)
        return self._lay_out(whole_steps)

    def _lay_out(self, listed: list[tuple[int, int, int]]) -> ctypes.c_void_p:
        start = self._arguments.ctypes.data
        rows = [(kernel, start + WORD_BYTES * first, tasks) for kernel, first, tasks in listed]
        rows.append((0, 0, 0))  # A step with no kernel ends the program.
        return np.array(rows, np.int64).ctypes.data_as(ctypes.c_void_p)

    @cached_property
    def _arguments(self) -> np.ndarray:
        return np.array(self._words, np.int64)

    def _thin_product(
        self,
        a: np.ndarray,
        b: np.ndarray,
        c: np.ndarray,
        bias: np.ndarray | None,
        *,
        adds: bool,
        is_transposed: bool,
    ) -> None:
        """Appends a product with few rows, or one with few columns as its transpose."""
        rows, inner = a.shape
        columns = b.shape[1]
        assert (len(b), *c.shape) == (inner, rows, columns)
        self.products += rows * inner * columns
        if adds:
            start = c, steps(c)
        elif bias is None:
            start = np.zeros(1, np.float32), (0, 0)
        else:
            start = bias, (0, 1)
        operands = [(a, steps(a)), (b, steps(b)), (c, steps(c)), start]
        if is_transposed:
            operands[:2] = operands[1], operands[0]
            operands = [(array, own_steps[::-1]) for array, own_steps in operands]
            rows, columns = columns, rows
        fields: list[Argument] = [Activation.NONE, None]
        for array, own_steps in operands:
            fields += [array, *own_steps]
        task_columns = round_up(_divide_up(LEAST_TASK_PRODUCTS, rows * inner), PANEL_COLUMNS)
        tasks = _divide_up(columns, task_columns)
        self.add("thin_product", *fields, rows, inner, columns, task_columns, tasks=tasks)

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
        of_a = a, a_rows, a_inner, _runs(a_rows, a_inner)
        return Activation.NONE, None, *of_a, b, *steps(b), c, c_rows, bias, adds, rows, inner, columns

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


def _kernel_address(name: str) -> int:
    return ctypes.cast(getattr(library.load(), name), ctypes.c_void_p).value or 0


def _is_thin(a: np.ndarray, b: np.ndarray) -> bool:
    """Says whether the kernel `thin_product` suits two matrices."""
    if not (a.size and b.size) or len(a) > MOST_THIN_ROWS:
        return False
    return len(a) == 1 if b.shape[1] < RUN else 1 in steps(b)


def _runs(row_offsets: np.ndarray, inner_offsets: np.ndarray) -> Runs:
    for runs, offsets in ((Runs.INNER, inner_offsets), (Runs.ROWS, row_offsets)):
        whole = offsets[: len(offsets) // RUN * RUN].reshape(-1, RUN)
        if whole.size and (np.diff(whole) == 1).all():
            return runs
    return Runs.NONE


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
    most_tasks = max(1, rows * inner * columns // LEAST_TASK_PRODUCTS)
    blocks_for_enough_tasks = min(rows // LEAST_TASK_ROWS, ENOUGH_TASKS // _divide_up(columns, TASK_COLUMNS))
    blocks = min(max(round(rows / TASK_ROWS), blocks_for_enough_tasks, 1), most_tasks)
    task_rows = round_up(_divide_up(rows, blocks), RUN)
    has_enough_tasks = blocks * _divide_up(columns, TASK_COLUMNS) >= ENOUGH_TASKS
    least_columns = max(_divide_up(LEAST_TASK_PRODUCTS, task_rows * inner), columns * blocks // MOST_TASKS)
    return task_rows, round_up(
        min(least_columns, columns), TASK_COLUMNS if has_enough_tasks else PANEL_COLUMNS
    )
