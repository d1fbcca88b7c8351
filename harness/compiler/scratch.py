"""The memory that all programs of one function share. Nothing in it lasts from one call to the next."""

import ctypes
import mmap
import sys

import numpy as np

from harness.kernels.program import Memory

LARGE_BYTES = 2**20


class Scratch(Memory):
    """Keeps a later program from needing more memory than the probe has measured for the first."""

    def take(self, place: int, size: int) -> np.ndarray:
        """Leaves room for a program that needs a little more. Pages cost nothing until they are used."""
        fits = place in self._buffers and len(self._buffers[place]) >= size
        return super().take(place, size if fits or size < LARGE_BYTES else size + size // 4)[:size]

    def release(self) -> None:
        """Gives the pages back until a program runs again, which makes room for a trace."""
        if sys.platform != "linux":
            return
        for buffer in self._buffers.values():
            if len(buffer) >= LARGE_BYTES:
                pages = buffer[-buffer.ctypes.data % mmap.PAGESIZE :]
                size = len(pages) - len(pages) % mmap.PAGESIZE
                ctypes.CDLL(None).madvise(
                    ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(size), mmap.MADV_DONTNEED
                )
