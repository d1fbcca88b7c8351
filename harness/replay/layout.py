"""Describes a store's records, and works out what they cost."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from harness.util.units import KIB, MIB, round_up

CHUNK_BYTES = 64 * KIB
MIN_FRAME_BYTES = 256
MAX_OPEN_CHUNKS_BYTES = 16 * MIB  # of all envs together
LANES = 8
SEGMENTS_PER_CAPACITY = 8
# Episodes are fewer than steps, so their first observations go in smaller segments.
STEPS_PER_FIRST = 8
MIN_INDEX_ROWS = 1024
CHUNK_INDEX = np.dtype([("place", "<u8"), ("length", "<u8"), ("digest", "<u8")])
# zstd's worst case on incompressible data: a header, and a little on every block.
CHUNK_HEADER_BYTES = 64


class Field(BaseModel):
    """The shape and the dtype of one array of a record."""

    model_config = ConfigDict(frozen=True)

    shape: tuple[PositiveInt, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_frame(self) -> bool:
        """Says whether it is a frame, which is compressed in chunks. All else is stored as it is."""
        return len(self.shape) >= 2 and self.nbytes >= MIN_FRAME_BYTES


@dataclass(frozen=True)
class Sizes:
    """The sizes of one log of observations."""

    envs: int  # how many are added at once
    vectors: int  # in a segment, as are the next two
    chunks: int
    index_rows: int
    open_files: int


class Layout(BaseModel):
    """What a store holds for each step, and how it is cut into files."""

    model_config = ConfigDict(frozen=True)

    observation: dict[str, Field]
    action: Field
    columns: dict[str, Field] = {}  # whatever else is kept with each step
    capacity: PositiveInt
    frame_stack: PositiveInt = 1
    envs: PositiveInt = 1  # envs that step together
    chunk_bytes: PositiveInt = CHUNK_BYTES
    min_segment_bytes: PositiveInt = MIB
    min_segment_records: PositiveInt = 64  # so that lanes of unequal chunks come out about even

    @cached_property
    def step_dtype(self) -> np.dtype:
        """Returns the record of a step.

        `episode` numbers its first observation. `age` counts its earlier steps, up to 255.
        """
        action = ("action", self.action.dtype, self.action.shape)
        own = [(f"+{name}", column.dtype, column.shape) for name, column in self.columns.items()]
        return np.dtype(
            [("episode", "<i8"), ("reward", "<f4"), ("age", "u1"), ("terminated", "?"), action, *own]
        )

    @cached_property
    def vector_dtype(self) -> np.dtype:
        return self._record(frames=False)

    @cached_property
    def frame_dtype(self) -> np.dtype:
        return self._record(frames=True)

    @property
    def frames_per_chunk(self) -> int:
        chunk_bytes = min(self.chunk_bytes, MAX_OPEN_CHUNKS_BYTES // self.envs)
        return max(1, chunk_bytes // max(1, self.frame_dtype.itemsize))

    @property
    def sizes(self) -> Sizes:
        """Returns the sizes of the log of what is seen after each step."""
        return self._sizes(self.envs, 1, open_files=LANES * (SEGMENTS_PER_CAPACITY + 2))

    @property
    def first_sizes(self) -> Sizes:
        """Returns the sizes of the log of each episode's first observation."""
        return self._sizes(1, STEPS_PER_FIRST, open_files=2 * LANES)

    def per_segment(self, record_bytes: int, steps_per_record: int = 1) -> int:
        """Returns how many records go in one segment. Old data is deleted a segment at a time."""
        share = self.capacity // (SEGMENTS_PER_CAPACITY * steps_per_record)
        least = max(self.min_segment_records, self.min_segment_bytes // record_bytes)
        return round_up(max(share, least), LANES * block_rows(record_bytes))

    def bytes_per_transition(self, episode_steps: float) -> int:
        """Returns the bytes that are read, with no help from compression.

        An episode has one observation more than steps.
        """
        return math.ceil(row_bytes(self.step_dtype) + self._observation_bytes * (1 + 1 / episode_steps))

    def disk_bytes(self, steps_taken: int, steps_kept: int, episode_steps: float) -> int:
        """Returns the most that is on disk while checkpoints of the last `steps_kept` steps are kept."""
        transition_bytes = self.bytes_per_transition(episode_steps)
        step_bytes = row_bytes(self.step_dtype)
        chunk_bytes = self.frames_per_chunk * self.frame_dtype.itemsize
        partly_needed = self.per_segment(step_bytes) * step_bytes  # the oldest segment of each log
        for sizes in (self.sizes, self.first_sizes):
            if self.vector_dtype.itemsize:
                partly_needed += sizes.vectors * row_bytes(self.vector_dtype)
            if chunk_bytes:
                partly_needed += sizes.chunks * chunk_bytes + sizes.index_rows * row_bytes(CHUNK_INDEX)
        transitions_held = self.capacity + steps_kept + self.envs * (self.frame_stack + 2)
        held = transitions_held * transition_bytes + partly_needed
        written = (steps_taken + 2 * self.envs) * transition_bytes
        return math.ceil(min(written, held) * (1 + 1 / LANES))  # with parity

    @property
    def _observation_bytes(self) -> float:
        size: float = row_bytes(self.vector_dtype) if self.vector_dtype.itemsize else 0
        if self.frame_dtype.itemsize:
            overhead = row_bytes(CHUNK_INDEX) + CHUNK_HEADER_BYTES
            size += self.frame_dtype.itemsize * 1.001 + overhead / self.frames_per_chunk
        return size

    def _sizes(self, envs: int, steps_each: int, open_files: int) -> Sizes:
        chunk_bytes = max(1, self.frames_per_chunk * self.frame_dtype.itemsize)
        chunks = self.per_segment(chunk_bytes, self.frames_per_chunk * steps_each)
        index_rows = max(chunks, min(MIN_INDEX_ROWS, self.min_segment_bytes))
        index_rows = round_up(index_rows, LANES * block_rows(row_bytes(CHUNK_INDEX)))
        vectors = self.per_segment(row_bytes(self.vector_dtype), steps_each)
        return Sizes(envs, vectors, chunks, index_rows, open_files)

    def _record(self, *, frames: bool) -> np.dtype:
        fields = self.observation.items()
        return np.dtype([(name, each.dtype, each.shape) for name, each in fields if each.is_frame == frames])


def row_bytes(dtype: np.dtype) -> int:
    """Returns the size of a record, padded to whole 8-byte words, with its check word."""
    return round_up(dtype.itemsize, 8) + 8


def block_rows(record_bytes: int) -> int:
    """Returns how many neighbouring rows lie together in a lane.

    One step's are mostly read with the next's.
    """
    return 8 if record_bytes <= 4 * KIB else 1
