"""Maps files into memory, and holds none of them open."""

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache
from pathlib import Path

import numpy as np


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


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address = ctypes.c_void_p
    size = ctypes.c_size_t
    number = ctypes.c_int
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.madvise.argtypes = [address, size, number]
    libc.munmap.argtypes = [address, size]
    return libc
