"""What the harness takes from tensorboardX, to write and to read TensorBoard's event files."""

import sys

# tensorboardX imports torch if it can, for a type hint. That would cost a script without torch 300 MiB.
_has_torch = sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from tensorboardX.proto import types_pb2 as dtypes
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter, masked_crc32c
finally:
    if not _has_torch:
        del sys.modules["torch"]

__all__ = ["DecodeError", "Event", "RecordWriter", "dtypes", "masked_crc32c"]
