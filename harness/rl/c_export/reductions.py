"""C for the operations that go along axes: sums, extremes and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.rl.c_export.arrays import Array, without_data
from harness.rl.c_export.elementwise import apply, formula, store
from harness.rl.c_export.function import Function, Value
from harness.rl.c_export.moving import reshaped

Axes = int | Sequence[int] | None


def reduce(
    name: str, function: Function, like: Tensor, values: Array, dim: Axes = None, *_: Any, **__: Any
) -> Array:
    """Combines the entries along some axes, by the elementwise operation of this name."""
    axes = _axes(values, dim)
    values = values.movedim(axes, list(range(-len(axes), 0)))
    kept = values.shape[: values.ndim - len(axes)]
    # Sums of floats are taken in doubles: one long chain of float additions would lose digits.
    is_long_sum = name == "add" and like.dtype.is_floating_point
    dtype = torch.float64 if is_long_sum else like.dtype
    result = function.new(kept, like.dtype)
    with function.loops(kept) as outer:
        first = function.read(values, values.shape, [*outer, *["0"] * len(axes)], dtype)
        total = function.assign("a", dtype, {"add": "0", "mul": "1"}.get(name, first))
        with function.loops(values.shape[len(kept) :]) as inner:
            entry = function.assign("b", dtype, function.read(values, values.shape, outer + inner, dtype))
            function.line(f"{total} = {formula(name, dtype, total, entry)};")
        store(function, result, outer, f"(float){total}" if dtype != like.dtype else total)
    return result.view(like.shape)


def _axes(values: Array, dim: Axes) -> list[int]:
    if isinstance(dim, int):
        dim = [dim]
    if not dim or not values.ndim:
        return list(range(values.ndim))
    return sorted(axis % values.ndim for axis in dim)


def mean(function: Function, like: Tensor, values: Array, dim: Axes = None, *_: Any, **__: Any) -> Array:
    total = reduce("add", function, like, values, dim)
    return apply("div", function, like, total, math.prod(values.shape) // like.numel())


def _variance(
    function: Function,
    like: Tensor,
    values: Array,
    dim: Axes = None,
    correction: float | None = None,
    **_: Any,
) -> Array:
    axes = _axes(values, dim)
    whole = without_data(values)
    means = mean(function, whole.sum(axes, keepdim=True), values, axes)
    deviations = apply("sub", function, whole, values, means)
    total = reduce("add", function, like, apply("mul", function, whole, deviations, deviations), axes)
    count = math.prod(values.shape) // like.numel()
    return apply("div", function, like, total, max(0, count - (1 if correction is None else correction)))


def _accumulate(name: str, function: Function, like: Tensor, values: Array, dim: int, **_: Any) -> Array:
    result = function.clone(values, like.dtype)
    rows = _rows(result, dim)
    with function.loops(rows.shape[:-1]) as outer:
        total = function.assign("a", like.dtype, "0" if name == "add" else "1")
        with function.loops(rows.shape[-1:]) as inner:
            entry = function.assign("b", like.dtype, rows.at(outer + inner))
            function.line(f"{total} = {formula(name, like.dtype, total, entry)};")
            store(function, rows, outer + inner, total)
    return result


def _rows(values: Array, axis: int) -> Array:
    """Returns a view that has this axis last."""
    return values.movedim(axis, -1) if values.ndim else values.view([1])


def _comes_before(first: str, second: str, dtype: torch.dtype, *, descending: bool) -> str:
    """Returns the condition that two entries are strictly in order. As in torch, a NaN is the largest."""
    larger, smaller = (first, second) if descending else (second, first)
    if not dtype.is_floating_point:
        return f"{larger} > {smaller}"
    return f"{larger} > {smaller} || (isnan({larger}) && !isnan({smaller}))"


def _place_of_extreme(
    sign: str, function: Function, like: Tensor, values: Array, dim: int | None = None, *_: Any, **__: Any
) -> Array:
    """Finds the first of the largest or the smallest entries. As in torch, a NaN counts as both."""
    rows = reshaped(function, values, [-1]) if dim is None else _rows(values, dim)
    result = function.new(rows.shape[:-1], torch.int64)
    with function.loops(result.shape) as outer:
        best = function.assign("a", rows.dtype, rows.at([*outer, "0"]))
        function.line(f"{result.at(outer)} = 0;")
        with function.loops(rows.shape[-1:]) as (place,):
            entry = function.assign("b", rows.dtype, rows.at([*outer, place]))
            is_better = f"{entry} {sign} {best}"
            if rows.dtype.is_floating_point:
                is_better += f" || (isnan({entry}) && !isnan({best}))"
            with function.braces(f"if ({is_better})"):
                function.line(f"{best} = {entry};")
                function.line(f"{result.at(outer)} = {place};")
    return result.view(like.shape)


def _extreme(
    name: str, sign: str, function: Function, like: Any, values: Array, dim: Value = None, *_: Any
) -> Any:
    """Writes `max` or `min`, which also gives the places if it is asked for one axis."""
    if dim is None:
        return reduce(name, function, like, values)
    return reduce(name, function, like[0], values, dim), _place_of_extreme(
        sign, function, like[1], values, dim
    )


def _sort(
    function: Function, like: Any, values: Array, dim: int = -1, descending: bool = False, **_: Any
) -> tuple[Array, Array]:
    """Sorts by insertion, which keeps equal entries in their order and needs no more memory."""
    result = function.new(values.shape, values.dtype)
    origins = function.new(values.shape, torch.int64)
    source, rows, places = (_rows(each, dim) for each in (values, result, origins))
    with function.loops(source.shape) as indices:
        *outer, newest = indices
        entry = function.assign("a", values.dtype, source.at(indices))
        place = function.assign("place", torch.int64, newest)
        here = [*outer, place]
        before = [*outer, f"({place} - 1)"]
        moves_up = _comes_before(entry, rows.at(before), values.dtype, descending=descending)
        with function.braces(f"for (; {place} > 0 && ({moves_up}); {place}--)"):
            function.line(f"{rows.at(here)} = {rows.at(before)};")
            function.line(f"{places.at(here)} = {places.at(before)};")
        store(function, rows, here, entry)
        function.line(f"{places.at(here)} = {newest};")
    return result, origins


def _top(
    function: Function, like: Any, values: Array, count: int, dim: int = -1, largest: bool = True, *_: Any
) -> list[Array]:
    return [each.narrow(dim, 0, count) for each in _sort(function, like, values, dim, largest)]


def _kth(function: Function, like: Any, values: Array, rank: int, dim: int = -1, *_: Any) -> list[Array]:
    return [each.narrow(dim, rank - 1, 1).view(like[0].shape) for each in _sort(function, like, values, dim)]


def _median(function: Function, like: Any, values: Array, dim: int | None = None, *_: Any) -> Any:
    """Takes the lower of two middle entries, as torch does."""
    if dim is None:
        return _median(function, [like], reshaped(function, values, [-1]), 0)[0]
    return _kth(function, like, values, (values.shape[dim] + 1) // 2, dim)


OPERATIONS = {
    "sum": partial(reduce, "add"),
    "prod": partial(reduce, "mul"),
    "amax": partial(reduce, "maximum"),
    "amin": partial(reduce, "minimum"),
    "any": partial(reduce, "logical_or"),
    "_is_any_true": partial(reduce, "logical_or"),
    "_is_all_true": partial(reduce, "logical_and"),
    "mean": mean,
    "var": _variance,
    "cumsum": partial(_accumulate, "add"),
    "cumprod": partial(_accumulate, "mul"),
    "argmax": partial(_place_of_extreme, ">"),
    "argmin": partial(_place_of_extreme, "<"),
    "max": partial(_extreme, "maximum", ">"),
    "min": partial(_extreme, "minimum", "<"),
    "sort": _sort,
    "topk": _top,
    "kthvalue": _kth,
    "median": _median,
}
