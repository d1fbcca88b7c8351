"""Writes every way to index as `take` and `put` with offsets, which are first checked against the bounds."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.compiler.primitives import Primitives, Rules
from harness.compiler.steps import Unsupported

RULES = Rules()
BREAK_TIES_FREELY = ("topk", "sort")
LEAST_ROW = 4
OUT_OF_RANGE = "An index is out of range for an axis of {} entries"
BY_MASK = "with a mask of booleans (whose shape depends on the values; torch.where has a fixed one)"


def _checked(own: Primitives, index: Tensor, size: int, *, wraps: bool = False) -> Tensor:
    if index.dtype in (torch.bool, torch.uint8):
        raise Unsupported(BY_MASK)
    index = index.long()
    own.require((index >= (-size if wraps else 0)) & (index < size), IndexError, OUT_OF_RANGE.format(size))
    return torch.where(index < 0, index + size, index) if wraps else index


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _grid(sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Returns the offset of each entry of an array with these axes."""
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(size) * stride
    return offsets


def _gather_offsets(own: Primitives, x: Tensor, dim: int, index: Tensor) -> Tensor:
    shape = x.shape or (1,)
    strides = _strides(shape)
    stride = strides[dim]
    strides[dim] = 0
    return _grid(index.shape, strides[: index.ndim]) + _checked(own, index, shape[dim]) * stride


def _index_offsets(
    own: Primitives, x: Tensor, indices: Sequence[Tensor | None], *, wraps: bool = True
) -> Tensor:
    """Returns the offsets of x[indices]. Indices that are not side by side give the first axes."""
    strides = _strides(x.shape)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    terms = [
        _checked(own, index, x.shape[axis], wraps=wraps) * strides[axis] for axis, index in given.items()
    ]
    chosen = sum(terms[1:], terms[0])
    others = [axis for axis in range(x.ndim) if axis not in given]
    before = min(given) if max(given) - min(given) < len(given) else 0
    sizes = [x.shape[axis] for axis in others]
    rest = _grid(sizes, [strides[axis] for axis in others])
    rest = rest.reshape(*sizes[:before], *[1] * chosen.ndim, *sizes[before:])
    return rest + chosen.reshape((*chosen.shape, *[1] * (len(others) - before)))


def _are_rows(x: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """Says whether these indices choose whole rows, which a kernel can move at once."""
    first, *others = indices
    is_wide = x.dtype == torch.float32 and math.prod(x.shape[1:]) >= LEAST_ROW
    return is_wide and first is not None and first.numel() > 0 and not others


def _index(own: Primitives, x: Tensor, indices: Any, *, wraps: bool = True) -> Tensor:
    if _are_rows(x, indices):
        return own.take_rows(x, _checked(own, indices[0], len(x), wraps=wraps))
    return own.take(x, _index_offsets(own, x, indices, wraps=wraps))


def _along(x: Tensor, dim: int, index: Tensor) -> list[Tensor | None]:
    if not x.ndim:
        raise Unsupported("on a tensor with no axes")
    return [*[None] * (dim % x.ndim), index.reshape(-1)]


def _put(own: Primitives, x: Tensor, offsets: Tensor, values: Any, accumulate: bool) -> Tensor:
    if not isinstance(values, Tensor):
        values = x.new_full((), values)
    while values.ndim > offsets.ndim:
        values = values.squeeze(0)
    return own.put(x, offsets, values.expand(offsets.shape), accumulate)


def _scatter(own: Primitives, x: Tensor, dim: int, index: Tensor, values: Any, accumulate: bool) -> Tensor:
    if isinstance(values, Tensor):
        values = values[tuple(slice(size) for size in index.shape)]
    return _put(own, x, _gather_offsets(own, x, dim, index), values, accumulate)


RULES["take"] = lambda own, x, index: own.take(x, _checked(own, index, x.numel(), wraps=True))
RULES["gather"] = lambda own, x, dim, index, **_: own.take(x, _gather_offsets(own, x, dim, index))
RULES["index"] = _index
RULES["embedding"] = lambda own, x, index, *_: _index(own, x, [index], wraps=False)
RULES["scatter_add"] = lambda own, x, dim, index, values: _scatter(own, x, dim, index, values, True)


@RULES.of("scatter")
def _scatter_over(
    own: Primitives, x: Tensor, dim: int, index: Tensor, values: Any, reduce: Any = None
) -> Tensor:
    if reduce not in (None, "add"):
        raise Unsupported(f"with reduce={reduce}")
    return _scatter(own, x, dim, index, values, reduce == "add")


@RULES.of("index_select")
def _index_select(own: Primitives, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _index(own, x, _along(x, dim, index), wraps=False)


@RULES.of("index_add")
def _index_add(
    own: Primitives, x: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: float = 1
) -> Tensor:
    offsets = _index_offsets(own, x, _along(x, dim, index), wraps=False)
    return _put(own, x, offsets, values if alpha == 1 else values * alpha, True)


@RULES.of("index_fill", "index_copy")
def _index_fill(own: Primitives, x: Tensor, dim: int, index: Tensor, values: Any) -> Tensor:
    return _put(own, x, _index_offsets(own, x, _along(x, dim, index)), values, False)


@RULES.of("index_put", "_index_put_impl")
def _index_put(
    own: Primitives, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and values.numel() == 1 and not accumulate:
        return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), values.reshape(()), x)
    if accumulate and _are_rows(x, indices) and values.shape == (*indices[0].shape, *x.shape[1:]):
        return own.add_to_rows(x, _checked(own, indices[0], len(x), wraps=True), values)
    return _put(own, x, _index_offsets(own, x, indices), values, accumulate)


@RULES.of("embedding_dense_backward")
def _embedding_backward(
    own: Primitives, gradient: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        raise Unsupported("with scale_grad_by_freq")
    gradient = gradient.masked_fill((index == padding).unsqueeze(-1), 0)
    return _index_put(own, gradient.new_zeros(count, gradient.shape[-1]), [index], gradient, True)


@RULES.of("select_backward")
def _select_backward(_: Primitives, gradient: Tensor, shape: list[int], dim: int, index: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    whole.select(dim, index).copy_(gradient)
    return whole


@RULES.of("slice_backward")
def _slice_backward(_: Primitives, gradient: Tensor, shape: list[int], *where: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    torch.ops.aten.slice(whole, *where).copy_(gradient)
    return whole


@RULES.of("flip")
def _flip(own: Primitives, x: Tensor, dims: list[int]) -> Tensor:
    if not x.ndim:
        return x
    strides = _strides(x.shape)
    last = sum((x.shape[dim] - 1) * strides[dim] for dim in dims)
    for dim in dims:
        strides[dim] *= -1
    return own.take(x, _grid(x.shape, strides) + last)


@RULES.of("repeat")
def _repeat(_: Primitives, x: Tensor, times: list[int]) -> Tensor:
    shape = [*[1] * (len(times) - x.ndim), *x.shape]
    pairs = list(zip(times, shape, strict=True))
    spread = x.reshape([each for size in shape for each in (1, size)])
    return spread.expand([each for pair in pairs for each in pair]).reshape([a * b for a, b in pairs])


@RULES.of("sort")
def _sort(own: Primitives, x: Tensor, dim: int = -1, descending: bool = False, **keywords: Any) -> Any:
    dim = keywords.get("dim", dim)
    keys = -x.double() if descending else x
    if descending:
        keys = keys.masked_fill(keys.isnan(), -math.inf)
    order = own.argsort(keys, dim)
    return x.gather(dim, order), order


@RULES.of("topk")
def _topk(
    own: Primitives, x: Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> Any:
    if not is_sorted:
        raise Unsupported("with sorted=False")
    return [each.narrow(dim, 0, count) for each in _sort(own, x, dim, largest)]


@RULES.of("put")
def _put_flat(own: Primitives, x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return own.put(x, _checked(own, index, x.numel(), wraps=True), values.reshape(index.shape), accumulate)
