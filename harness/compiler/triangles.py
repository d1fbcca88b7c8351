"""Solves with triangular matrices, and factors into them, as `MultivariateNormal` does.

Each row takes steps of its own, for all matrices of a batch at once. So this is for small matrices.
"""

from typing import Any

import torch
from torch import Tensor

from harness.compiler.primitives import Primitives, Rules
from harness.compiler.steps import Unsupported

RULES = Rules()
MOST_ROWS = 64


def _rows(matrix: Tensor) -> int:
    if not 0 < matrix.shape[-1] <= MOST_ROWS:
        raise Unsupported(f"on a matrix of no rows, or of more than {MOST_ROWS}")
    return matrix.shape[-1]


@RULES.of("linalg_solve_triangular")
def _solve(
    own: Primitives, a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve(own, a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    rows = _rows(a)
    rest = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    solved = {}
    for row in reversed(range(rows)) if upper else range(rows):
        found = rest[..., -1:, :] if upper else rest[..., :1, :]
        solved[row] = found if unitriangular else found / a[..., row : row + 1, row : row + 1]
        if upper:
            rest = rest[..., :-1, :] - a[..., :row, row : row + 1] * solved[row]
        else:
            rest = rest[..., 1:, :] - a[..., row + 1 :, row : row + 1] * solved[row]
    return torch.cat([solved[row] for row in range(rows)], -2)


@RULES.of("linalg_cholesky_ex")
def _cholesky(own: Primitives, a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """Returns the factor, and no error's code: it stops at a matrix that has no factor."""
    rest = a.mT if upper else a
    columns = []
    for row in range(_rows(a)):
        pivot = rest[..., :1, :1]
        own.require(pivot > 0, ValueError, "A matrix, such as a covariance, is not positive definite")
        column = rest[..., :1] / pivot.sqrt()
        columns.append(torch.cat([a.new_zeros(*a.shape[:-2], row, 1), column], -2))
        below = column[..., 1:, :]
        rest = rest[..., 1:, 1:] - below * below.mT
    lower = torch.cat(columns, -1)
    return lower.mT if upper else lower, a.new_zeros(a.shape[:-2], dtype=torch.int32)
