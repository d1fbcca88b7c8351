"""The few operations that a trace for a GPU writes with others. A rule returns NotImplemented to keep one."""

from typing import Any

import torch
from torch import Tensor

from harness.compiler import decompositions, indexing, triangles
from harness.compiler.primitives import Primitives, Rules
from harness.compiler.steps import Unsupported

RULES = Rules(triangles.RULES)  # The libraries' own may wait for the GPU.

# Division, `alpha` and `lerp` round differently for a Python number than for a tensor. A number that changes
# becomes a tensor, so a constant must round as one too, or a restart would change the bits.


@RULES.of("div")
def _divide(_: Primitives, x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode or isinstance(other, Tensor) or not isinstance(x, Tensor):
        return NotImplemented
    return x / torch.tensor(other, dtype=torch.result_type(x, 0.0))


def _with_alpha(operation: Any) -> Any:
    def rule(_: Primitives, x: Tensor, other: Any, *, alpha: Any = 1) -> Any:
        if alpha == 1 or not (isinstance(other, Tensor) and other.is_floating_point()):
            return NotImplemented
        return operation(x, other * alpha)

    return lambda own, *args, **kwargs: rule(own, *args, **kwargs) if len(args) == 2 else NotImplemented


RULES["add"] = _with_alpha(torch.add)
RULES["sub"] = _with_alpha(torch.sub)


@RULES.of("lerp")
def _lerp(_: Primitives, x: Tensor, end: Tensor, weight: Any) -> Any:
    if isinstance(weight, Tensor):
        return NotImplemented
    return x.lerp(end, torch.tensor(weight, dtype=x.dtype))


# Torch's own kernels for the rest read a value back, and a graph cannot wait for that.


@RULES.of("masked_fill")
def _masked_fill(own: Primitives, x: Tensor, mask: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return NotImplemented
    return decompositions.RULES["masked_fill"](own, x, mask, value)


@RULES.of("index")
def _index(_: Primitives, x: Tensor, indices: Any) -> Any:
    if _has_mask(indices):
        raise Unsupported(indexing.BY_MASK)
    return NotImplemented


@RULES.of("index_put", "_index_put_impl")
def _index_put(own: Primitives, x: Tensor, indices: Any, *more: Any) -> Any:
    if not _has_mask(indices):
        return NotImplemented
    return indexing.RULES["index_put"](own, x, indices, *more)


@RULES.of("_linalg_check_errors")
def _check_errors(own: Primitives, codes: Tensor, name: str, **_: Any) -> None:
    own.require(codes == 0, ValueError, f"{name} has no result for this matrix")


def _has_mask(indices: Any) -> bool:
    return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)
