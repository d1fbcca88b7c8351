"""Reads pieces of a growing file. A small one costs no system call, and a large one waits only once."""

import io
import mmap
import os
from pathlib import Path

from harness.units import KIB

MAX_MAPPED_READ_BYTES = 2 * KIB
# A file that has grown by this share is mapped again.
REMAP_GROWTH = 1.125


class Reader:
    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path)
        self._mapped: mmap.mmap | bytes = b""

    def read(self, offset: int, length: int) -> bytes:
        """Fewer bytes if the file is too short."""
        if length <= MAX_MAPPED_READ_BYTES:
            if offset > REMAP_GROWTH * len(self._mapped) and (size := os.fstat(self._file.fileno()).st_size):
                self._mapped = map_for_random_reads(self._file.fileno(), size)
            if offset + length <= len(self._mapped):
                return self._mapped[offset : offset + length]
        self._file.seek(offset)
        return self._file.read(length)

    def close(self) -> None:
        self._mapped = b""
        self._file.close()


def map_for_random_reads(descriptor: int, size: int) -> mmap.mmap:
    mapped = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        mapped.madvise(mmap.MADV_RANDOM)
    return mapped
