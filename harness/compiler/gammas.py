"""The gamma function and its draws, which the Beta, Dirichlet and Gamma distributions need.

All is worked out in float64, by Stirling's series. Recurrences take a small argument up to where that holds.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from harness.compiler import draws
from harness.compiler.primitives import Primitives, Rules
from harness.compiler.steps import Unsupported

RULES = Rules()
SHIFT = 10
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # numbers 2, 4 and so on
# Over 95% of tries are accepted, so fewer than one draw in 10**10 has none. That gives a value near the mode.
TRIES = 8


def _series(z: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Returns the sum of each coefficient over z**2, z**4 and so on."""
    inverse_square = (z * z).reciprocal()
    total = inverse_square * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * inverse_square
    return total


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns where x is negative, x or else 1 - x, and the angle that the reflection formulas take."""
    x = x.double()
    is_negative = x < 0
    return is_negative, torch.where(is_negative, 1 - x, x), (x - x.round()) * math.pi


def _like(found: Tensor, x: Tensor) -> Tensor:
    return found.to(torch.result_type(x, 1.0))


@RULES.of("lgamma")
def _log_gamma(_: Primitives, x: Tensor) -> Tensor:
    is_negative, positive, angle = _reflected(x)
    is_small = positive < SHIFT
    product = positive
    for step in range(1, SHIFT):
        product = product * (positive + step)
    z = torch.where(is_small, positive + SHIFT, positive)
    tail = _series(z, [each / (2 * n * (2 * n - 1)) for n, each in enumerate(BERNOULLI, 1)]) * z
    found = (z - 0.5) * z.log() - z + tail + math.log(math.tau) / 2 - torch.where(is_small, product, 1).log()
    found = torch.where(is_negative, (math.pi / angle.sin().abs()).log() - found, found)
    return _like(torch.where(x.isinf(), math.inf, found), x)


@RULES.of("digamma")
def _digamma(_: Primitives, x: Tensor) -> Tensor:
    is_negative, positive, angle = _reflected(x)
    z = positive + SHIFT
    found = z.log() - 0.5 / z - _series(z, [each / (2 * n) for n, each in enumerate(BERNOULLI, 1)])
    for step in range(SHIFT):
        found = found - (positive + step).reciprocal()
    mirrored = torch.where(angle == 0, math.nan, found - math.pi / angle.tan())
    return _like(torch.where(is_negative, mirrored, found), x)


@RULES.of("polygamma")
def _trigamma(_: Primitives, order: int, x: Tensor) -> Tensor:
    if order != 1:
        raise Unsupported(f"of order {order}")
    is_negative, positive, angle = _reflected(x)
    z = positive + SHIFT
    found = (_series(z, BERNOULLI) + 0.5 / z + 1) / z
    for step in range(SHIFT):
        found = found + (positive + step).square().reciprocal()
    return _like(torch.where(is_negative, (math.pi / angle.sin()).square() - found, found), x)


def _log_of_draws(source: draws.Source, shapes: Tensor) -> Tensor:
    """Draws from gamma distributions by Marsaglia and Tsang's method, and returns the logarithms."""
    source.own.require(shapes > 0, RuntimeError, "A concentration is not above zero")
    is_boosted = shapes < 1
    level = torch.where(is_boosted, shapes.double() + 1, shapes.double()) - 1 / 3
    normals = source.normal((TRIES, *shapes.shape), torch.float32).double()
    roots = normals / (level * 9).sqrt() + 1
    logs = roots.log() * 3  # A NaN, from a root below zero, is never accepted.
    bounds = normals.square() / 2 + level * (1 - roots**3 + logs)
    is_accepted = source.uniform(normals.shape, torch.float32).log() < bounds
    found = torch.zeros_like(level)
    for attempt in range(TRIES):
        found = torch.where(is_accepted[attempt], logs[attempt], found)
    boost = source.uniform(shapes.shape, torch.float64).log() / shapes
    return found + level.log() + torch.where(is_boosted, boost, 0)


@draws.RULES.of("_standard_gamma")
def _gamma_draws(source: draws.Source, shapes: Tensor) -> Tensor:
    return _log_of_draws(source, shapes).exp().to(shapes.dtype).clamp(min=torch.finfo(shapes.dtype).tiny)


@draws.RULES.of("_sample_dirichlet")
def _dirichlet_draws(source: draws.Source, concentrations: Tensor) -> Tensor:
    limits = torch.finfo(concentrations.dtype)
    shares = _log_of_draws(source, concentrations).softmax(-1).to(concentrations.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)
