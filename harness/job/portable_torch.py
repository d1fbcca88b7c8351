"""Replaces two of torch's operations in a portable run.

Its library's matrix product is then three times as slow, and its square root still depends on the CPU.
"""

import warnings
from functools import cache, lru_cache, partial
from threading import current_thread, get_ident, main_thread
from typing import Any

import numpy as np
import torch

from harness.kernels import threads
from harness.kernels.program import Program

LEAST_PRODUCTS = 2**19  # For fewer, torch's own is done before ours is set up.
KEPT_PROGRAMS = 256


@cache
def install(helpers: int) -> Any:
    """Replaces the operations for the rest of the process, since the cache keeps what this returns."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # Torch warns that an operation is replaced.
        library.impl("mm", partial(_mm, threads.pool(helpers)), "CPU")
        library.impl("addmm", partial(_addmm, threads.pool(helpers)), "CPU")
        library.impl("sqrt", _sqrt, "CPU")
        library.impl("sqrt_", lambda values: values.copy_(_sqrt(values)), "CPU")
    return library


def _sqrt(values: torch.Tensor) -> torch.Tensor:
    if values.dtype not in (torch.float32, torch.float64):
        return torch.sqrt(values, out=values.new_empty(0, dtype=torch.result_type(values, 1.0)))
    roots = torch.empty_like(values)
    with np.errstate(invalid="ignore"):
        np.sqrt(values.numpy(force=True), out=roots.numpy())
    return roots


def _mm(pool: threads.Pool, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if _suits(a, b):
        return _product(pool, a, b)
    return torch.mm(a, b, out=a.new_empty(0))  # The form with `out` is still torch's own.


def _addmm(
    pool: threads.Pool, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any
) -> torch.Tensor:
    if _suits(a, b) and not factors and (bias.shape, bias.dtype) == (b.shape[1:], b.dtype):
        return _product(pool, a, b, bias)
    return torch.addmm(bias, a, b, **factors, out=a.new_empty(0))


def _suits(a: torch.Tensor, b: torch.Tensor) -> bool:
    are_floats = a.dtype == b.dtype == torch.float32 and a.dim() == b.dim() == 2
    return are_floats and a.shape[1] == b.shape[0] and a.numel() * b.shape[1] >= LEAST_PRODUCTS


def _product(pool: threads.Pool, a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    c = a.new_empty(a.shape[0], b.shape[1])
    arrays = [each.numpy(force=True) for each in (a, b, c, *bias)]
    transposed = tuple(not each.flags.c_contiguous and each.flags.f_contiguous for each in arrays)
    dense = [each.T if flag else each for each, flag in zip(arrays, transposed, strict=True)]
    program, placeholders = _program(tuple(each.shape for each in dense), transposed, get_ident())
    for placeholder, array in zip(placeholders, dense, strict=True):
        program.bind(placeholder, array)
    if current_thread() is main_thread():
        pool.run(program)
    else:
        program.run()
    program.unbind()
    return c


@lru_cache(KEPT_PROGRAMS)
def _program(
    shapes: tuple[tuple[int, ...], ...], transposed: tuple[bool, ...], _thread: int
) -> tuple[Program, list[np.ndarray]]:
    program = Program()
    placeholders = [program.placeholder(*shape) for shape in shapes]
    operands = [each.T if flag else each for each, flag in zip(placeholders, transposed, strict=True)]
    program.product(*operands)
    return program, placeholders
