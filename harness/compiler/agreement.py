"""Says whether the kernels and torch give the same, to within rounding."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

OF_THE_RESULT = 1e-3
OF_THE_INPUTS = 1e-4  # A sum may cancel, and still has the rounding error of its terms.
OF_A_STEP = 1e-2
OF_A_PARAMETER = 1e-6
NEAR_OVERFLOW = 1e37
BUG = "If the function's values are sound, this is a bug in the harness."


def difference(found: np.ndarray, expected: np.ndarray, inputs: Sequence[Tensor]) -> str | None:
    """Returns the first pair of entries that differ, in words, or None."""
    if (found == expected).all():
        return None
    if found.dtype.kind != "f":
        return _first(found, expected, found != expected)
    tolerance = OF_THE_RESULT * _size(expected)
    if not _beyond(found, expected, tolerance):
        return None
    sizes = sorted(_size(each.numpy(force=True)) for each in inputs if each.is_floating_point())
    if sizes:
        tolerance += OF_THE_INPUTS * sizes[-1] * max([1, *sizes[-2:-1]])
    return _beyond(found, expected, tolerance)


def difference_of_steps(found: np.ndarray, expected: np.ndarray, start: np.ndarray) -> str | None:
    """Does the same for a parameter after a step, which may be far smaller than the parameter itself."""
    with np.errstate(all="ignore"):
        return _beyond(found, expected, OF_A_STEP * _size(expected - start) + OF_A_PARAMETER * _size(start))


def _beyond(found: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    with np.errstate(all="ignore"):
        # Once a number has overflowed, the order of operations decides between an infinity and a NaN.
        is_finite = (np.abs(found) < NEAR_OVERFLOW) | (np.abs(expected) < NEAR_OVERFLOW)
        return _first(found, expected, is_finite & ~(np.abs(found - expected) <= tolerance))


def _first(found: np.ndarray, expected: np.ndarray, is_wrong: np.ndarray) -> str | None:
    if not is_wrong.any():
        return None
    return f"{found[is_wrong].flat[0]} where torch gives {expected[is_wrong].flat[0]}"


def _size(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
