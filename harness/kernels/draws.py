"""NumPy's own distributions as C functions, which give a Generator's numbers without its Python."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.random import _generator


def gumbel_address() -> int:
    """Returns the address of the function that draws one number for `Generator.gumbel`."""
    return ctypes.cast(_library().random_gumbel, ctypes.c_void_p).value or 0


def address_of(rng: np.random.Generator) -> int:
    """Returns what those functions take for a generator. It holds for as long as that lives."""
    return rng.bit_generator.ctypes.bit_generator.value or 0


def integers(rng: np.random.Generator, low: int, high: int, size: int) -> np.ndarray:
    """Returns what `rng.integers` would, in a fraction of the time."""
    drawn = np.empty(size, np.int64)
    if size:
        integers_into(rng, drawn)(low, high)
    return drawn


def integers_into(rng: np.random.Generator, drawn: np.ndarray) -> Callable[[int, int], None]:
    """Returns a function that fills this vector of int64 as `rng.integers(low, high)` would."""
    fill = _fill()
    size = len(drawn)
    target = ctypes.c_int64.from_buffer(drawn.data)

    def draw(low: int, high: int) -> None:
        if low >= high:
            raise ValueError(f"There is no integer from {low} up to {high}.")
        fill(rng.bit_generator.ctypes.bit_generator, low, high - low - 1, size, False, target)

    return draw


@cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL(_generator.__file__)


@cache
def _fill() -> Any:
    fill = _library().random_bounded_uint64_fill
    word = ctypes.c_uint64
    target = ctypes.POINTER(ctypes.c_int64)
    fill.argtypes = [ctypes.c_void_p, word, word, ctypes.c_ssize_t, ctypes.c_bool, target]
    fill.restype = None
    return fill
