"""C for matrix products, convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.rl.c_export.arrays import Array, without_data
from harness.rl.c_export.elementwise import apply
from harness.rl.c_export.function import Function, Value
from harness.rl.c_export.moving import padded
from harness.rl.c_export.reductions import mean, reduce

Sizes = Sequence[int]  # one for each axis of a picture


def _add_products(function: Function, totals: Array, first: Array, second: Array) -> None:
    """Adds `first * second` to `totals`, all broadcast together. That sums where `totals` has one entry.

    Callers put the outputs on the last axis. A compiler can then use vectors, and reorders no sum for it.
    """
    shape = torch.broadcast_shapes(totals.shape, first.shape, second.shape)
    with function.loops(shape) as indices:
        total, left, right = (each.expand(shape).at(indices) for each in (totals, first, second))
        function.line(f"{total} += {left} * {right};")


def _product(function: Function, like: Tensor, first: Value, second: Value) -> Array:
    result = function.copy(function.new(like.shape, like.dtype), 0)
    if first.shape[-1]:
        totals = result.viewed(lambda tensor: tensor.unsqueeze(-2))
        left = function.array(first).viewed(lambda tensor: tensor.unsqueeze(-1))
        right = function.array(second).viewed(lambda tensor: tensor.unsqueeze(-3))
        _add_products(function, totals, left, right)
    return result


def _linear(
    function: Function,
    like: Tensor,
    bias: Value,
    first: Value,
    second: Value,
    beta: float = 1,
    alpha: float = 1,
) -> Array:
    result = _product(function, like, first, second)
    if alpha != 1:
        result = apply("mul", function, like, result, alpha)
    if beta == 0:
        return result
    if beta != 1:
        bias = apply("mul", function, like, bias, beta)
    return apply("add", function, like, result, bias)


def _each_axis(sizes: Sizes | int, axes: int) -> list[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * (axes // len(given))


def _windows(values: Array, counts: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Array:
    """Replaces the last axes with one for the windows along each, and then one for the kernel along each."""
    lead = values.ndim - len(kernel)
    steps = values.strides[lead:]
    between = [step * each for step, each in zip(steps, stride, strict=True)]
    within = [step * each for step, each in zip(steps, dilation, strict=True)]
    shape = (*values.shape[:lead], *counts, *kernel)
    return replace(values, shape=shape, strides=(*values.strides[:lead], *between, *within))


def _margins(
    sizes: Sizes, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[tuple[int, int]]:
    """Returns how far the windows reach out before and after each axis."""
    margins = []
    for axis, size in enumerate(sizes):
        reach = (counts[axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1
        margins.append((padding[axis], max(0, reach - padding[axis] - size)))
    return margins


def _convolution(
    function: Function,
    like: Tensor,
    values: Value,
    weight: Value,
    bias: Value,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _: Sizes,
    groups: int,
) -> Array:
    """The loops go over the batch, the windows, the kernel, the groups, their inputs and their outputs."""
    kernel = weight.shape[2:]
    axes = len(kernel)
    stride, padding, dilation = (_each_axis(each, axes) for each in (stride, padding, dilation))
    batch, channels, *sizes = like.shape
    if transposed:  # Each input adds to a window of the outputs.
        counts = values.shape[2:]
        margins = _margins(sizes, counts, kernel, stride, padding, dilation)
        outer = [size + sum(margin) for size, margin in zip(sizes, margins, strict=True)]
        result = function.new([batch, *outer, channels], like.dtype).movedim(-1, 1)
        totals = _windows(result, counts, kernel, stride, dilation)
        inputs = function.array(values).view([*values.shape, *[1] * axes])
    else:
        margins = _margins(values.shape[2:], sizes, kernel, stride, padding, dilation)
        result = function.new([batch, *sizes, channels], like.dtype).movedim(-1, 1)
        totals = result.view([*like.shape, *[1] * axes])
        inputs = _windows(padded(function, values, margins, 0), sizes, kernel, stride, dilation)

    def grouped(tensor: Tensor, axis: int) -> Tensor:
        return tensor.movedim(axis, -1).unflatten(-1, (groups, -1))

    def in_loop_order(tensor: Tensor) -> Tensor:
        tensor = grouped(tensor, 0).movedim(0, -1)
        return tensor if transposed else tensor.transpose(-1, -2)

    weights = weight.viewed(in_loop_order) if isinstance(weight, Array) else in_loop_order(weight)
    function.copy(result.movedim(1, -1), 0 if bias is None else bias)
    _add_products(
        function,
        totals.viewed(lambda tensor: grouped(tensor, 1).unsqueeze(-2)),
        inputs.viewed(lambda tensor: grouped(tensor, 1).unsqueeze(-1)),
        function.array(weights),
    )
    if transposed:
        return padded(function, result, [(-before, -after) for before, after in margins], 0)
    return result


def _pool(
    name: str, fill: float, axes: int, function: Function, like: Tensor, values: Array, *geometry: Any
) -> Array:
    """Combines each window's entries. `geometry` is the kernel, the stride, the padding and the dilation."""
    kernel, stride, padding, dilation = (_each_axis(each, axes) for each in geometry)
    counts = like.shape[-axes:]
    margins = _margins(values.shape[-axes:], counts, kernel, stride, padding, dilation)
    windows = _windows(padded(function, values, margins, fill), counts, kernel, stride, dilation)
    return reduce(name, function, like, windows, range(-axes, 0))


def _max_pool(
    axes: int,
    function: Function,
    like: Any,
    values: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    *_: Any,
) -> tuple[Array, None]:
    lowest = -math.inf if values.dtype.is_floating_point else torch.iinfo(values.dtype).min
    geometry = [kernel, stride or kernel, padding, dilation]
    return _pool("maximum", lowest, axes, function, like[0], values, *geometry), None


def _average_pool(
    axes: int,
    function: Function,
    like: Tensor,
    values: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    totals = _pool("add", 0, axes, function, like, values, kernel, stride or kernel, padding, 1)
    # Torch's own pooling of ones shows what it divides each window by.
    ones = torch.ones(1, *values.shape[-axes:], dtype=torch.float64)
    pool = getattr(torch.ops.aten, f"avg_pool{axes}d")
    settings = [kernel, stride, _each_axis(padding, axes), ceil_mode, count_include_pad]
    divisors = (pool(ones, *settings, 1) / pool(ones, *settings, divisor_override)).round()
    return apply("div", function, like, totals, divisors.to(like.dtype))


def _adaptive_pool(combine: Any, function: Function, like: Tensor, values: Array, counts: Sizes) -> Array:
    """Pools one axis after another, since each window has a size of its own."""
    for axis, count in enumerate(counts, start=values.ndim - len(counts)):
        size = values.shape[axis]
        result = function.new([*values.shape[:axis], count, *values.shape[axis + 1 :]], like.dtype)
        for place in range(count):
            start = place * size // count
            end = math.ceil((place + 1) * size / count)
            target = result.narrow(axis, place, 1)
            window = values.narrow(axis, start, end - start)
            function.copy(target, combine(function, without_data(target), window, axis))
        values = result
    return values


def _adaptive_max_pool(function: Function, like: Any, values: Array, counts: Sizes) -> tuple[Array, None]:
    return _adaptive_pool(partial(reduce, "maximum"), function, like[0], values, counts), None


OPERATIONS = {
    "mm": _product,
    "bmm": _product,
    "addmm": _linear,
    "convolution": _convolution,
    "max_pool2d_with_indices": partial(_max_pool, 2),
    "max_pool3d_with_indices": partial(_max_pool, 3),
    "adaptive_max_pool2d": _adaptive_max_pool,
    "adaptive_max_pool3d": _adaptive_max_pool,
    "_adaptive_avg_pool2d": partial(_adaptive_pool, mean),
    "_adaptive_avg_pool3d": partial(_adaptive_pool, mean),
    "avg_pool2d": partial(_average_pool, 2),
    "avg_pool3d": partial(_average_pool, 3),
}
