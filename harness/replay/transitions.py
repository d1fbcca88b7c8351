"""Builds transitions from a store's three logs: their frame stacks, and their steps ahead."""

import ctypes
import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from harness.kernels import library
from harness.replay.damage import Span
from harness.replay.layout import Layout
from harness.replay.observations import Observation, ObservationLog
from harness.replay.rows import Rows

ALIGNED_ROWS = 16  # Each array has room for a multiple of so many rows, so that the next is aligned.
KEPT_SIZES = 32
_BYTE = ctypes.c_ubyte


class Found(NamedTuple):
    """Arrays with a row for each transition."""

    rewards: np.ndarray  # If n_step is above 1, each step has a column, which is 0 past the episode's end.
    n_steps: np.ndarray
    terminated: np.ndarray
    begins_episode: np.ndarray
    episodes: np.ndarray
    actions: np.ndarray
    columns: dict[str, np.ndarray]
    observations: Observation
    next_observations: Observation


class Kept(NamedTuple):
    """Transitions whose arrays stay in place."""

    records: np.ndarray
    found: Found
    read: Callable[[], int]  # It fills `found` from `records`, and returns 0 if it could read them all.


class Reader:
    """Reads transitions of `n_step` steps. The kernel `transitions` writes their arrays into one block."""

    def __init__(
        self, layout: Layout, steps: Rows, seen: ObservationLog, firsts: ObservationLog, n_step: int
    ) -> None:
        self._layout = layout
        self._seen = seen
        self._firsts = firsts
        self._logs = [steps, *filter(None, [seen.vectors, firsts.vectors])]
        self._vector_names = layout.vector_dtype.names or ()
        self._arrays: list[tuple[tuple[int, ...], np.dtype, int]] = []  # a row's shape, the dtype, the start
        self._row_bytes = 0
        self._places: dict[int, tuple[int, list[Any]]] = {}

        # The fields of a `struct reading`. After one step, two stacks share all their frames but one.
        depth = layout.frame_stack
        frames = depth + 1 if n_step == 1 else 2 * depth
        words = [log.address for log in self._logs] + [0] * (3 - len(self._logs))
        words += [layout.envs, n_step, depth, frames]
        words.append(self._add_array((n_step,) if n_step > 1 else (), np.float32))
        words += [self._add_array((), dtype) for dtype in (np.int64, bool, bool)]
        step_names = ["episode", "action", *(f"+{name}" for name in layout.columns)]
        fields = self._add_fields(layout.step_dtype, step_names, ())
        for _ in range(2):
            fields += self._add_fields(layout.vector_dtype, self._vector_names, (depth,))
        words.append(self._add_array((frames,), np.int64) if seen.frames else -1)
        words += [len(step_names), len(self._vector_names), *fields]
        self._reading = np.array(words, np.int64).tobytes()

    def read(self, records: np.ndarray, lost: list[Span]) -> Found:
        """Returns the transitions of these records. None looks ahead into a span of records that is `lost`.

        It raises Unreadable at any damage.
        """
        count = len(records)
        size, places = self._places.get(count) or self._place(count)
        block = np.empty(size, np.uint8)
        spans = np.array(lost, np.int64).tobytes() if lost else None
        arguments = self._reading, records.tobytes(), count, spans, len(lost), _BYTE.from_buffer(block.data)
        missed = _kernel()(*arguments)
        while missed:
            record, place = divmod(missed, 4)
            self._logs[place - 1].read(np.array([record]))  # This maps its file, or finds the damage.
            missed = _kernel()(*arguments)
        return self._found(records, block, places)

    def keep(self, count: int) -> Kept:
        """Returns arrays for so many transitions that have no frames, which can be read again and again."""
        size, places = self._place(count)
        block = np.zeros(size, np.uint8)
        records = np.zeros(count, np.int64)
        numbers = records.ctypes.data_as(ctypes.c_char_p)
        read = partial(_kernel(), self._reading, numbers, count, None, 0, _BYTE.from_buffer(block.data))
        return Kept(records, self._found(records, block, places), read)

    def _found(self, records: np.ndarray, block: np.ndarray, places: list[Any]) -> Found:
        rewards, n_steps, terminated, begins, episodes, actions, *rest = [
            np.ndarray(shape, dtype, block, start) for shape, dtype, start in places
        ]
        arrays = iter(rest)
        columns = dict(zip(self._layout.columns, arrays, strict=False))
        observations = dict(zip(self._vector_names, arrays, strict=False))
        next_observations = dict(zip(self._vector_names, arrays, strict=False))
        if self._seen.frames:
            depth = self._layout.frame_stack
            for name, part in self._frames(records, next(arrays)).items():
                observations[name] = part[:, :depth]
                next_observations[name] = part[:, -depth:]
            observations = {name: observations[name] for name in self._layout.observation}
            next_observations = {name: next_observations[name] for name in self._layout.observation}
        return Found(
            rewards, n_steps, terminated, begins, episodes, actions, columns, observations, next_observations
        )

    def _frames(self, records: np.ndarray, sources: np.ndarray) -> Observation:
        """Returns the frames at these sources: a record of what was seen, or ~episode for a first frame."""
        assert self._seen.frames
        assert self._firsts.frames
        places = (sources < 0).nonzero()
        episodes = ~sources[places]
        sources[places] = records[places[0]]  # Any record that exists will do, since it is replaced below.
        found = self._seen.frames.read(sources)
        frames = {name: found[name] for name in found.dtype.names or ()}
        if len(episodes):
            firsts = self._firsts.frames.read(episodes)
            for name, part in frames.items():
                part[places] = firsts[name]
        return frames

    def _add_array(self, shape: tuple[int, ...], dtype: Any) -> int:
        """Adds an array whose rows have this shape. Returns the bytes of one row of all arrays before it."""
        start = self._row_bytes
        self._arrays.append((shape, np.dtype(dtype), start))
        self._row_bytes += math.prod(shape) * np.dtype(dtype).itemsize
        return start

    def _add_fields(self, record: np.dtype, names: Iterable[str], stack: tuple[int, ...]) -> list[int]:
        """Adds an array for each of these fields of a record, and returns a `struct field` for each."""
        words = []
        for name in names:
            assert record.fields
            dtype, offset, *_ = record.fields[name]
            words += [offset, dtype.itemsize, self._add_array(stack + dtype.shape, dtype.base)]
        return words

    def _place(self, count: int) -> tuple[int, list[Any]]:
        """Returns the size of the block for so many transitions, and each array's shape, dtype and start."""
        if len(self._places) >= KEPT_SIZES:
            self._places.clear()
        room = (count // ALIGNED_ROWS + 1) * ALIGNED_ROWS
        places = [((count, *shape), dtype, start * room) for shape, dtype, start in self._arrays]
        self._places[count] = self._row_bytes * room, places
        return self._places[count]


@cache
def _kernel() -> Any:
    kernel = library.load().transitions
    number = ctypes.c_int64
    content = ctypes.c_char_p  # ctypes takes bytes faster than an array.
    kernel.argtypes = [content, content, number, content, number, ctypes.POINTER(_BYTE)]
    kernel.restype = number
    return kernel
