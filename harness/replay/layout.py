"""The shape of a store's records, and what they cost."""

import math
from functools import cached_property

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from harness.units import KIB, MIB, round_up

CHUNK_BYTES = 64 * KIB
MIN_FRAME_BYTES = 256
SEGMENTS_PER_CAPACITY = 8
CHUNK_INDEX = np.dtype([("offset", "<u8"), ("length", "<u8"), ("digest", "<u8")])
# zstd's worst case on incompressible data: a header, and a little on every block.
CHUNK_HEADER_BYTES = 64


class Field(BaseModel):
    model_config = ConfigDict(frozen=True)

    shape: tuple[PositiveInt, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_frame(self) -> bool:
        """Frames are compressed in chunks. All else is stored as it is."""
        return len(self.shape) >= 2 and self.nbytes >= MIN_FRAME_BYTES


class Layout(BaseModel):
    model_config = ConfigDict(frozen=True)

    observation: dict[str, Field]
    action: Field
    columns: dict[str, Field] = {}  # whatever else is kept with each step
    capacity: PositiveInt
    frame_stack: PositiveInt = 1
    envs: PositiveInt = 1  # envs that step together
    chunk_bytes: PositiveInt = CHUNK_BYTES
    min_segment_bytes: PositiveInt = MIB

    @cached_property
    def step_dtype(self) -> np.dtype:
        """`observation` numbers what was seen before the action. `age` counts its episode's earlier steps."""
        action = ("action", self.action.dtype, self.action.shape)
        own = [(f"+{name}", column.dtype, column.shape) for name, column in self.columns.items()]
        return np.dtype(
            [("observation", "<i8"), ("reward", "<f4"), ("age", "u1"), ("terminated", "?"), action, *own]
        )

    @cached_property
    def vector_dtype(self) -> np.dtype:
        return self._record(frames=False)

    @cached_property
    def frame_dtype(self) -> np.dtype:
        return self._record(frames=True)

    @property
    def frames_per_chunk(self) -> int:
        return max(1, self.chunk_bytes // max(1, self.frame_dtype.itemsize))

    def per_segment(self, record_bytes: int, steps_per_record: int = 1) -> int:
        """How many records go in one file. Old data is deleted a file at a time."""
        share = self.capacity // (SEGMENTS_PER_CAPACITY * steps_per_record)
        return max(1, share, self.min_segment_bytes // record_bytes)

    def bytes_per_transition(self, episode_steps: float) -> int:
        """With no help from compression. Each episode stores one observation more than it has steps."""
        observation: float = row_bytes(self.vector_dtype) if self.vector_dtype.itemsize else 0
        if self.frame_dtype.itemsize:
            overhead = row_bytes(CHUNK_INDEX) + CHUNK_HEADER_BYTES
            observation += self.frame_dtype.itemsize * 1.001 + overhead / self.frames_per_chunk
        return math.ceil(row_bytes(self.step_dtype) + observation * (1 + 1 / episode_steps))

    def disk_bytes(self, steps_taken: int, steps_kept: int, episode_steps: float) -> int:
        """The most that is on disk while checkpoints from the last `steps_kept` steps can be restored."""
        each = self.bytes_per_transition(episode_steps)
        partly_needed = self.capacity // SEGMENTS_PER_CAPACITY + self.envs * (self.frame_stack + 2)
        held = (self.capacity + steps_kept + partly_needed) * each + 4 * self.envs * self.min_segment_bytes
        return min((steps_taken + 2 * self.envs) * each, held)

    def _record(self, *, frames: bool) -> np.dtype:
        fields = self.observation.items()
        return np.dtype([(name, each.dtype, each.shape) for name, each in fields if each.is_frame == frames])


def row_bytes(dtype: np.dtype) -> int:
    """A record, padded to whole 8-byte words, and its check word."""
    return round_up(dtype.itemsize, 8) + 8
