"""Writes convolutions and pooling with products and reductions over the patches of a picture.

In here a picture has its channels last, so that a row of a patch lies in one piece.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from harness.compiler.primitives import Primitives, Rules
from harness.compiler.steps import Unsupported

RULES = Rules()


@dataclass
class Window:
    """How patches are cut. Each field has a number for each axis of the picture, or one for all."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    rank: int

    def __post_init__(self) -> None:
        self.stride = self.stride or self.size
        for name in ("size", "stride", "padding", "dilation"):
            numbers = list(getattr(self, name))
            setattr(self, name, numbers * (self.rank // len(numbers)))

    def patches(self, pictures: Tensor, filling: float = 0) -> Tensor:
        """Returns a view by picture, the patch's position, the position in the patch, and channel."""
        if any(self.padding):
            sides = [side for each in reversed(self.padding) for side in (each, each)]
            pictures = pad(pictures, [0, 0, *sides], value=filling)
        return self._cut(pictures.contiguous())

    def fold(self, patches: Tensor, sides: Sequence[int]) -> Tensor:
        """Returns pictures of this size, in which each pixel is the sum of its entries in all patches."""
        padded = [side + 2 * padding for side, padding in zip(sides, self.padding, strict=True)]
        pictures = patches.new_zeros(len(patches), *padded, patches.shape[-1])
        places = self._cut(pictures)[tuple(slice(count) for count in patches.shape)]
        # A piece of the window that is no wider than the stride does not overlap itself.
        pieces: list[list[Any]] = []
        for size, stride, dilation in zip(self.size, self.stride, self.dilation, strict=True):
            width = max(1, stride // dilation)
            pieces.append([slice(start, start + width) for start in range(0, size, width)])
        for piece in itertools.product(*pieces):
            places[..., *piece, :].add_(patches[..., *piece, :])
        inside = [slice(at, at + side) for side, at in zip(sides, self.padding, strict=True)]
        return pictures[(slice(None), *inside)]

    def _cut(self, pictures: Tensor) -> Tensor:
        counts = []
        strides = []
        inner_strides = []
        for axis in range(self.rank):
            span = (self.size[axis] - 1) * self.dilation[axis] + 1
            counts.append((pictures.shape[axis + 1] - span) // self.stride[axis] + 1)
            strides.append(pictures.stride(axis + 1) * self.stride[axis])
            inner_strides.append(pictures.stride(axis + 1) * self.dilation[axis])
        shape = len(pictures), *counts, *self.size, pictures.shape[-1]
        return pictures.as_strided(shape, (pictures.stride(0), *strides, *inner_strides, 1))


def _last(x: Tensor) -> Tensor:
    return x.movedim(1, -1)


def _first(x: Tensor) -> Tensor:
    return x.movedim(-1, 1)


def _forward(own: Primitives, window: Window, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    return _first(own.product(window.patches(_last(x)), _last(weight).flatten(1).T, window.rank + 1, *bias))


def _at_input(window: Window, gradient: Tensor, weight: Tensor, sides: Sequence[int]) -> Tensor:
    rows = _last(gradient)
    patches = rows.flatten(0, -2) @ _last(weight).flatten(1)
    return _first(window.fold(patches.view(*rows.shape[:-1], *_last(weight).shape[1:]), sides))


def _at_weight(own: Primitives, window: Window, gradient: Tensor, x: Tensor) -> Tensor:
    half = window.rank + 1
    patches = window.patches(_last(x)).permute(*range(half, 2 * half), *range(half))
    return _first(own.product(patches, _last(gradient).flatten(0, -2), half).movedim(-1, 0))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _window(weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]) -> Window:
    return Window(weight.shape[2:], stride, padding, dilation, weight.ndim - 2)


@RULES.of("convolution")
def _convolution(
    own: Primitives,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    window = _window(weight, stride, padding, dilation)
    if bias is not None and groups == 1 and not is_transposed:
        return _forward(own, window, x, weight, bias)
    pairs = zip(x.chunk(groups, 1), weight.chunk(groups), strict=True)
    if is_transposed:
        sides = []
        for axis, side in enumerate(x.shape[2:]):
            span = (window.size[axis] - 1) * window.dilation[axis] + 1
            more = output_padding[axis % len(output_padding)] - 2 * window.padding[axis]
            sides.append((side - 1) * window.stride[axis] + span + more)
        found = _joined([_at_input(window, *pair, sides) for pair in pairs], 1)
    else:
        found = _joined([_forward(own, window, *pair) for pair in pairs], 1)
    return found if bias is None else _first(_last(found) + bias)


@RULES.of("convolution_backward")
def _convolution_backward(
    own: Primitives,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    _: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    __: Any,
    groups: int,
    wanted: list[bool],
) -> Any:
    window = _window(weight, stride, padding, dilation)
    gradient = _first(_last(gradient).contiguous())
    at_inputs = []
    at_weights = []
    for part, inputs, weights in zip(
        gradient.chunk(groups, 1), x.chunk(groups, 1), weight.chunk(groups), strict=True
    ):
        if is_transposed:
            at_inputs.append(_forward(own, window, part, weights))
            at_weights.append(_at_weight(own, window, inputs, part))
            continue
        if wanted[0]:
            at_inputs.append(_at_input(window, part, weights, x.shape[2:]))
        at_weights.append(_at_weight(own, window, part, inputs))
    at_input = _joined(at_inputs, 1) if wanted[0] else None
    return at_input, _joined(at_weights, 0), _last(gradient).flatten(0, -2).sum(0)


@RULES.of("constant_pad_nd")
def _pad(_: Primitives, x: Tensor, sides: list[int], filling: float = 0) -> Tensor:
    shape = list(x.shape)
    inside = [slice(None)] * x.ndim
    for back, (before, after) in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
        x = x.narrow(-back, max(0, -before), x.shape[-back] + min(0, before) + min(0, after))
        shape[-back] += before + after
        inside[-back] = slice(max(0, before), max(0, before) + x.shape[-back])
    padded = x.new_full(shape, filling)
    padded[tuple(inside)].copy_(x)
    return padded


def _planes(x: Tensor) -> Tensor:
    """Returns each channel as a picture of its own."""
    return x.reshape(-1, *x.shape[-2:], 1)


@RULES.of("max_pool2d_with_indices")
def _max_pool(
    _: Primitives,
    x: Tensor,
    size: list[int],
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    *__: Any,
) -> Any:
    window = Window(size, stride, padding, dilation, 2)
    values, best = window.patches(_planes(x), -math.inf).flatten(3).max(3)
    pixels = torch.arange(x.shape[-2] * x.shape[-1]).view(1, *x.shape[-2:], 1)
    places = window.patches(pixels).flatten(3).expand(len(best), -1, -1, -1).gather(3, best.unsqueeze(3))
    shape = *x.shape[:-2], *values.shape[1:]
    return values.view(shape), places.view(shape)


@RULES.of("max_pool2d_with_indices_backward")
def _max_pool_backward(_: Primitives, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    places = rest[-1].flatten(-2)
    return x.new_zeros(x.flatten(-2).shape).scatter_add(-1, places, gradient.flatten(-2)).view(x.shape)


def _averaging(
    size: list[int],
    stride: Any = (),
    padding: Any = (0,),
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[Window, int]:
    if rounds_up or (any(padding) and not counts_padding):
        raise Unsupported("with ceil_mode, or without count_include_pad")
    window = Window(size, stride, padding, (1,), 2)
    return window, divisor or math.prod(window.size)


@RULES.of("avg_pool2d")
def _average_pool(_: Primitives, x: Tensor, *settings: Any) -> Tensor:
    window, divisor = _averaging(*settings)
    means = window.patches(_planes(x)).sum((3, 4, 5)) / divisor
    return means.view(*x.shape[:-2], *means.shape[1:])


@RULES.of("avg_pool2d_backward")
def _average_pool_backward(_: Primitives, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    window, divisor = _averaging(*settings)
    patches = (_planes(gradient) / divisor)[..., None, None].expand(-1, -1, -1, *window.size, 1)
    return window.fold(patches, x.shape[-2:]).reshape(x.shape)
