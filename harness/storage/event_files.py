"""Reads the scalars in one of TensorBoard's event files, which may be growing, torn or damaged.

A record is its length in 8 bytes, a checksum of those, an Event, and a checksum of that.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from harness.util.event_protos import DecodeError, Event, dtypes, masked_crc32c
from harness.util.units import MIB

HEADER = struct.Struct("<QI")
CHECKSUM_BYTES = 4
MOST_EVENT_BYTES = MIB  # A larger one is a picture, a video or a graph, and is passed over unread.
MOST_DAMAGED_BYTES = 4 * MIB  # of one file, after which the rest of it is not read
SEARCH_BYTES = 2**16
# Where a length of 1 to 65,535 may begin.
_LENGTH = re.compile(rb"(?=(?:[^\0].|\0[^\0])\0{6})", re.S)
# For each type of tensor: how struct reads its bytes, and the field that may hold its number instead.
_TENSORS = {
    dtypes.DT_FLOAT: ("<f", "float_val"),
    dtypes.DT_DOUBLE: ("<d", "double_val"),
    dtypes.DT_INT32: ("<i", "int_val"),
    dtypes.DT_INT64: ("<q", "int64_val"),
    dtypes.DT_HALF: ("<e", "half_val"),
}


class Scalar(NamedTuple):
    tag: str
    step: int
    value: float


@dataclass
class Position:
    """How far a file has been read."""

    offset: int = 0
    damaged_bytes: int = 0

    @property
    def is_given_up(self) -> bool:
        return self.damaged_bytes > MOST_DAMAGED_BYTES


def read(file: IO[bytes], size: int, position: Position) -> Iterator[list[Scalar]]:
    """Yields the scalars of each whole record, and moves `position` past it first.

    Each item takes a bounded time, so a record with no scalars and a stretch of damage yield an empty list.
    """
    while position.offset + HEADER.size <= size and not position.is_given_up:
        file.seek(position.offset)
        length = _length(file.read(HEADER.size))
        if length is None:
            skipped = _bytes_to_next_record(file, position.offset)
            position.offset += skipped
            position.damaged_bytes += skipped
            yield []
            continue
        end = position.offset + HEADER.size + length + CHECKSUM_BYTES
        if end > size:  # Its writer has not finished it, and may never.
            return
        position.offset = end
        yield _scalars(file.read(length + CHECKSUM_BYTES)) if length <= MOST_EVENT_BYTES else []


def _length(header: bytes) -> int | None:
    """Returns the length in a record's header, or None if this is no header."""
    if len(header) < HEADER.size:
        return None
    length, checksum = HEADER.unpack(header)
    return length if masked_crc32c(header[:8]) == checksum else None


def _bytes_to_next_record(file: IO[bytes], offset: int) -> int:
    """Returns how far the next small record is from a damaged header, or how far there is none."""
    file.seek(offset)
    content = file.read(SEARCH_BYTES)
    for found in _LENGTH.finditer(content, 1):
        if _length(content[found.start() : found.start() + HEADER.size]):
            return found.start()
    return max(1, len(content) - HEADER.size + 1)


def _scalars(record: bytes) -> list[Scalar]:
    content = record[:-CHECKSUM_BYTES]
    try:
        event = Event.FromString(content)
    except DecodeError:
        return []
    found = []
    for value in event.summary.value:
        number = _number(value)
        if number is not None:
            found.append(Scalar(value.tag, event.step, number))
    # The checksum is slow, so a picture is spared it.
    if found and masked_crc32c(content) != int.from_bytes(record[-CHECKSUM_BYTES:], "little"):
        return []
    return found


def _number(value: Any) -> float | None:
    """Returns the number in one value of a summary, in the old form or as a tensor, if it is a scalar."""
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return value.simple_value
    tensor = value.tensor
    if kind != "tensor" or tensor.dtype not in _TENSORS:
        return None
    # Some writers name the plugin only at a tag's first value.
    if value.metadata.plugin_data.plugin_name not in ("", "scalars"):
        return None
    if any(dimension.size != 1 for dimension in tensor.tensor_shape.dim):
        return None
    layout, field = _TENSORS[tensor.dtype]
    numbers = getattr(tensor, field)
    content = tensor.tensor_content
    if numbers and field == "half_val":  # It holds the bits.
        content = struct.pack("<H", numbers[0] & 0xFFFF)
    elif numbers:
        return float(numbers[0])
    return float(struct.unpack(layout, content)[0]) if len(content) == struct.calcsize(layout) else None
