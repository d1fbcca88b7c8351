"""A list of arrays as a safetensors file, written and read with no copy of a large one on the heap."""

import json
import mmap
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from harness import durable
from harness.errors import WriteFailed
from harness.units import MIB

MAX_COPIED_BYTES = 4 * MIB
MAPPED_DTYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8", "U8": "u1"}


def write(path: Path, arrays: list[np.ndarray]) -> None:
    """The caller syncs the file."""
    try:
        safetensors.numpy.save_file({str(index): array for index, array in enumerate(arrays)}, path)
    except safetensors.SafetensorError as error:
        raise WriteFailed(f"Cannot write {path}: {str(error).rpartition(': ')[2]}.") from error
    with durable.writing(path):
        path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes it private.


def read(path: Path) -> list[np.ndarray]:
    """A large array is a view of the file, whose pages the kernel can reclaim."""
    with safetensors.safe_open(path, "np") as checked, path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        body = 8 + int.from_bytes(mapped[:8], "little")
        header, arrays = json.loads(mapped[8:body]), []
        for name in map(str, range(len(header))):
            start, end = header[name]["data_offsets"]
            if end - start > MAX_COPIED_BYTES and (dtype := MAPPED_DTYPES.get(header[name]["dtype"])):
                content = np.frombuffer(mapped, np.uint8, end - start, body + start)
                arrays.append(content.view(dtype).reshape(header[name]["shape"]))
            else:
                arrays.append(checked.get_tensor(name))
    return arrays
