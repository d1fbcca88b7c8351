"""Stacks of byte planes as a network's input."""

import ctypes

import numpy as np

from harness.kernels import library


def weave(planes: np.ndarray, scale: float, floats: np.ndarray) -> None:
    """Turns (pictures, planes, pixels, channels) bytes into (pictures, pixels, planes, channels) floats."""
    assert planes.dtype == np.uint8 and floats.dtype == np.float32
    assert floats.size == planes.size and floats.flags.c_contiguous
    if not planes[:1].flags.c_contiguous:
        planes = np.ascontiguousarray(planes)
    source = ctypes.c_void_p(planes.ctypes.data)
    target = ctypes.c_void_p(floats.ctypes.data)
    step, *sizes = map(ctypes.c_int64, (planes.strides[0], *planes.shape))
    library.load().pictures(source, step, target, *sizes, ctypes.c_float(scale))
