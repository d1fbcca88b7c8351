"""Writes torch's random operations with uniform numbers.

A call takes one key from each generator that it draws on, and all its numbers follow from that key. So the
generator's state, which a checkpoint has, decides them, and they are the same on every CPU.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.compiler.primitives import Primitives, Rules
from harness.compiler.steps import Unsupported

RULES = Rules()
MOST_INTEGERS = 2**40  # A draw has 52 bits, so a wider range would not be even.


class Source:
    """Draws for one operation."""

    def __init__(self, own: Primitives, generator: torch.Generator | None, dtype: torch.dtype | None) -> None:
        self.own = own
        self.dtype = dtype
        self._generator = generator

    def uniform(self, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype or torch.get_default_dtype()
        if dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"in {dtype}")
        return self.own.uniform(shape, dtype, self._generator)

    def normal(self, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
        radius = (self.uniform(shape, dtype).log() * -2).sqrt()
        return radius * (self.uniform(shape, dtype) * math.tau).cos()

    def integers(self, shape: Any, low: int, high: int, dtype: torch.dtype) -> Tensor:
        if not 0 < high - low <= MOST_INTEGERS:
            raise Unsupported(f"from {low} to {high}")
        return ((self.uniform(shape, torch.float64) * (high - low)).floor() + low).to(self.dtype or dtype)


def draw(own: Primitives, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    rest = {key: each for key, each in kwargs.items() if key in ("mean", "std", "p")}
    found = RULES[name](Source(own, kwargs.get("generator"), kwargs.get("dtype")), *args, **rest)
    if "out" in kwargs:
        return kwargs["out"].copy_(found)
    return args[0].copy_(found) if name.endswith("_") else found


def _like(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda source, x: method(source, x.shape, source.dtype or x.dtype)


RULES["rand"] = Source.uniform
RULES["randn"] = Source.normal
RULES["rand_like"] = _like(Source.uniform)
RULES["randn_like"] = _like(Source.normal)
RULES["uniform_"] = lambda source, x, low=0, high=1: source.uniform(x.shape, x.dtype) * (high - low) + low
RULES["normal_"] = lambda source, x, mean=0, std=1: source.normal(x.shape, x.dtype) * std + mean
RULES["exponential_"] = lambda source, x, rate=1: source.uniform(x.shape, x.dtype).log() / -rate
RULES["bernoulli_"] = lambda source, x, p=0.5: source.uniform(x.shape, torch.float32) < p


@RULES.of("bernoulli")
def _bernoulli(source: Source, x: Tensor, p: float | None = None) -> Tensor:
    if p is None:
        source.own.require((x >= 0) & (x <= 1), RuntimeError, "A probability is not between 0 and 1")
    return (source.uniform(x.shape, torch.float32) < (x if p is None else p)).to(x.dtype)


@RULES.of("normal")
def _normal(source: Source, mean: Any, std: Any = 1, shape: Any = None) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if isinstance(std, Tensor):
        source.own.require(std >= 0, RuntimeError, "A normal distribution's deviation is negative or NaN")
    if not tensors:
        return source.normal(shape) * std + mean
    return source.normal(torch.broadcast_tensors(*tensors)[0].shape, tensors[0].dtype) * std + mean


@RULES.of("randint")
def _randint(source: Source, *arguments: Any) -> Tensor:
    *bounds, shape = arguments
    low, high = [0, *bounds][-2:]
    return source.integers(shape, low, high, torch.int64)


@RULES.of("randint_like", "random_")
def _randint_like(source: Source, x: Tensor, *bounds: Any) -> Tensor:
    if not bounds or not all(isinstance(each, int) for each in bounds):
        raise Unsupported("without whole numbers as its bounds")
    low, high = [0, *bounds][-2:]
    return source.integers(x.shape, low, high, x.dtype)


@RULES.of("randperm")
def _randperm(source: Source, count: int) -> Tensor:
    return source.own.argsort(source.uniform((count,), torch.float64), 0).to(source.dtype or torch.int64)


@RULES.of("multinomial")
def _multinomial(source: Source, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """Lets the choices race, each with an exponential time at the rate of its weight."""
    message = "The probabilities of a draw are negative, not finite, or too few of them are above zero"
    source.own.require((weights >= 0) & (weights < math.inf), RuntimeError, message)
    source.own.require((weights > 0).sum(-1) >= (1 if replacement else count), RuntimeError, message)
    if replacement or count == 1:
        shape = *weights.shape[:-1], count, weights.shape[-1]
        return (weights.unsqueeze(-2) / -source.uniform(shape, weights.dtype).log()).argmax(-1)
    return (weights / -source.uniform(weights.shape, weights.dtype).log()).topk(count).indices


@RULES.of("native_dropout")
def _dropout(source: Source, x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = source.uniform(x.shape, torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept
