"""What a decomposition may use besides torch's own operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

Rule = Callable[..., Any]  # It takes the primitives, and then an operation's arguments.


class Primitives:
    is_for_gpu = False

    def require(self, holds: Tensor, error: type[Exception], message: str) -> None:
        """Has the program stop and raise this error, unless every entry is true."""
        raise NotImplementedError

    def uniform(self, shape: Any, dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
        """Returns numbers between 0 and 1 that are new at each call."""
        raise NotImplementedError

    def lowered(self, name: str, in_torch: Callable[[], Tensor], *arguments: Any) -> Tensor:
        """Returns what the lowering of this name gives for these arguments. `in_torch` must agree with it."""
        raise NotImplementedError

    def sum_of_squares(self, x: Tensor, dims: Any, keepdim: bool) -> Tensor:
        return self.lowered("squares", lambda: (x * x).sum(dims, keepdim), x, dims)

    def product(self, a: Tensor, b: Tensor, inner_axes: int, *bias: Tensor) -> Tensor:
        """Returns the product of a matrix `b` and a view `a`, whose last `inner_axes` count as one."""
        return self.lowered("mm", lambda: sum(bias, a.flatten(-inner_axes) @ b), a, b, *bias)

    def argsort(self, x: Tensor, dim: int) -> Tensor:
        return self.lowered("argsort", lambda: x.argsort(dim=dim, stable=True), x, dim)

    def take(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Returns the entries at these offsets, which must be known to lie within `x`."""
        return self.lowered("take", lambda: x.take(offsets), x, offsets)

    def put(self, x: Tensor, offsets: Tensor, values: Tensor, adds: bool) -> Tensor:
        """Returns `x` with values at these offsets, which must be known to lie within it."""
        return self.lowered("put", lambda: x.put(offsets, values, adds), x, offsets, values, adds)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Returns these rows of a tensor of floats, which must be known to lie within it."""
        return self.lowered("take_rows", lambda: x[rows], x, rows)

    def add_to_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """Returns `x` with values added to these rows, which must be known to lie within it."""
        return self.lowered("put", lambda: x.index_put((rows,), values, True), x, rows, values, True)


def is_tracing() -> bool:
    """Says whether a trace is recording, for code that is written otherwise for eager torch."""
    return isinstance(_get_current_dispatch_mode(), Primitives)


def is_tracing_for_gpu() -> bool:
    """Says whether a trace is recording in which each operation stays a kernel of its own."""
    mode = _get_current_dispatch_mode()
    return isinstance(mode, Primitives) and mode.is_for_gpu


class Rules(dict[str, Rule]):
    """Decompositions by the names of their operations. One that returns NotImplemented leaves a primitive."""

    def of(self, *names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register
