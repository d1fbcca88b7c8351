"""Arrays as a safetensors file, written and read with no copy of a large one on the heap."""

import hashlib
import json
import mmap
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from harness.util import durable, trees
from harness.util.units import MIB, round_up

# Windows renames no folder in which a file is mapped, and a rejected checkpoint is renamed.
MAX_COPIED_BYTES = sys.maxsize if sys.platform == "win32" else 4 * MIB
MAPPED_DTYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8", "U8": "u1"}


def write(path: Path, arrays: list[np.ndarray]) -> str:
    """Writes and syncs the file, and returns its SHA-256. The disk and the checksum work side by side."""
    pieces = _pieces({str(place): array for place, array in enumerate(arrays)})
    digest = hashlib.sha256()

    def add_up() -> None:
        for piece in pieces:
            digest.update(piece)

    with ThreadPoolExecutor(1) as beside:
        # A script's exit handler can start no thread.
        finish = beside.submit(add_up).result if threading.main_thread().is_alive() else add_up
        durable.write(path, *pieces)
        finish()
    return digest.hexdigest()


def replace_named(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the file whole or not at all. Arrays that were read from the file before stay as they are."""
    draft = path.with_name(path.name + ".tmp")
    durable.write(draft, *_pieces(arrays))
    durable.rename(draft, path)


def read(path: Path) -> list[np.ndarray]:
    """Returns the list that `write` was given, as `read_named` reads it."""
    named = read_named(path)
    return [named[str(place)] for place in range(len(named))]


def read_named(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays by name. A large one is a view of the file, whose pages the kernel can reclaim."""
    with safetensors.safe_open(path, "np") as checked, path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        body = 8 + int.from_bytes(mapped[:8], "little")
        header = json.loads(mapped[8:body])
        arrays = {}
        for name in checked.keys():  # noqa: SIM118
            start, end = header[name]["data_offsets"]
            dtype = MAPPED_DTYPES.get(header[name]["dtype"])
            if dtype and end - start > MAX_COPIED_BYTES:
                content = np.frombuffer(mapped, np.uint8, end - start, body + start)
                arrays[name] = content.view(dtype).reshape(header[name]["shape"])
            else:
                arrays[name] = checked.get_tensor(name)
    return arrays


def copy_on_disk(tree: Any, path: Path) -> Any:
    """Returns a copy of a tree whose large arrays are views of a new file, and so take no memory."""
    skeleton, parts = trees.split(tree)
    path.unlink(missing_ok=True)  # An earlier copy may still be mapped.
    with durable.writing(path), path.open("wb") as file:
        file.writelines(_pieces({str(place): array for place, array in enumerate(parts)}))
    copied = trees.join(skeleton, read(path))
    path.unlink()
    return copied


def _pieces(arrays: Mapping[str, np.ndarray]) -> list[bytes | memoryview]:
    """Returns the header, and then the arrays. The widest dtypes come first, so that all are aligned."""
    header = {}
    bodies = []
    end = 0
    for name, array in sorted(arrays.items(), key=lambda each: -each[1].itemsize):
        kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (end, end + array.nbytes)}
        end += array.nbytes
        bodies.append(array.astype(array.dtype.newbyteorder("<"), copy=False).ravel().view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    return [len(text).to_bytes(8, "little") + text, *bodies]
