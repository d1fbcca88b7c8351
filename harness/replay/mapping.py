"""Reads of many files at once, through maps that hold no file open."""

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from harness.units import KIB

MAX_INDEXED_BYTES = 16 * KIB
WORD = np.dtype("<u8")


class Mapping:
    """A file's first `size` bytes. Python's mmap keeps a descriptor, and a store has hundreds of files."""

    def __init__(self, path: Path, size: int) -> None:
        with path.open("rb") as file:
            if sys.platform == "win32":
                self._owner = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
                self.address: int = np.frombuffer(self._owner, np.uint8).ctypes.data
            else:
                self.address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
                if self.address == -1:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
                _libc().madvise(self.address, size, mmap.MADV_RANDOM)
                weakref.finalize(self, _libc().munmap, self.address, size).atexit = False
        self.content = memoryview((ctypes.c_ubyte * size).from_address(self.address)).cast("B")


def place_of(address: int) -> int:
    """As `gather` takes it: in words, from the first that is not at the null address."""
    return address // 8 - 1


def gather(places: np.ndarray, row_bytes: int) -> np.ndarray:
    """A copy of the row of 8-byte words at each place. The caller answers for the places."""
    shape = len(places), row_bytes // 8
    if row_bytes <= MAX_INDEXED_BYTES:
        return np.ndarray(shape, WORD, _memory(row_bytes)[places])
    rows = np.empty(shape, WORD)
    for row, place in enumerate(places.tolist()):
        ctypes.memmove(rows.ctypes.data + row * row_bytes, 8 * (place + 1), row_bytes)
    return rows


@cache
def _memory(row_bytes: int) -> np.ndarray:
    """The whole address space, so that one index reaches any number of maps. Printing it would crash."""
    view = {"version": 3, "data": (8, True), "shape": (2**46,), "strides": (8,), "typestr": f"|V{row_bytes}"}
    return np.asarray(SimpleNamespace(__array_interface__=view))


@cache
def _libc() -> ctypes.CDLL:
    libc, address, size, number = (
        ctypes.CDLL(None, use_errno=True),
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
    )
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.madvise.argtypes, libc.munmap.argtypes = [address, size, number], [address, size]
    return libc
