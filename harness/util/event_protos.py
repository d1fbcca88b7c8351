"""What the harness takes from tensorboardX, to write and to read TensorBoard's event files."""

import struct

from harness.util import imports

# The package imports torch and the clients of two clouds, if it can. That would cost a script 300 MiB.
with imports.deferring("tensorboardX"):
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from tensorboardX.crc32c import crc32c
    from tensorboardX.proto import types_pb2 as dtypes
    from tensorboardX.proto.event_pb2 import Event

__all__ = ["DecodeError", "Event", "as_record", "dtypes", "masked_crc32c"]

MASK_DELTA = 0xA282EAD8


def masked_crc32c(content: bytes) -> int:
    checksum = crc32c(content)
    return ((checksum >> 15 | checksum << 17) + MASK_DELTA) % 2**32


def as_record(event: Event) -> bytes:
    """Returns an event as a file holds it: its length and then its bytes, each with a checksum."""
    content = event.SerializeToString()
    length = struct.pack("<Q", len(content))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, content))
