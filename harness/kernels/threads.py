"""Threads that run a program together, with the caller or behind its back."""

import ctypes
import threading
from functools import cache

import numpy as np

from harness.kernels import library
from harness.kernels.program import Program

LEAST_SHARED_PRODUCTS = 2**22  # Waking a thread takes as long as a third of these.
COUNTERS = 6  # in `struct pool`


class Pool:
    """Runs programs with so many helper threads. They live as long as the process, so get it from `pool`."""

    def __init__(self, helpers: int) -> None:
        self._helpers = helpers
        self._library = library.load()
        self._running: Program | None = None
        # The fields of a `struct pool`. The kernels have no C library, so they borrow Python's locks.
        words = [
            ctypes.cast(ctypes.pythonapi.PyThread_acquire_lock_timed, ctypes.c_void_p).value,
            ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value,
            _held_lock(),
            helpers,
        ]
        words += [0] * COUNTERS
        for _ in range(helpers):
            words += [_held_lock(), 0]
        self._address = np.array(words, np.int64).ctypes.data_as(ctypes.c_void_p)
        for place in range(helpers):
            arguments = self._address, ctypes.c_int64(place)
            threading.Thread(target=self._library.serve, args=arguments, daemon=True).start()

    def run(self, program: Program) -> None:
        """Runs a program to its end. The caller does it alone if the threads are busy, or if it is small."""
        if self._running or not self._helpers or program.products < LEAST_SHARED_PRODUCTS:
            program.run()
        else:
            self.begin(program)
            self.finish()

    def begin(self, program: Program) -> None:
        """Hands a program to the threads, and returns at once."""
        self.finish()
        self._running = program
        self._library.begin(self._address, program.address)

    def finish(self) -> None:
        """Helps with what is left of the program that has begun."""
        if self._running:
            self._library.finish(self._address)
            self._running = None


pool = cache(Pool)


def _held_lock() -> int:
    """Returns the address of a new lock of Python's, which is held."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
    return lock
