"""Writes torch's larger operations with its smaller ones. Where there is no rule here, torch's is used."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.compiler.primitives import Primitives, Rules
from harness.compiler.steps import Unsupported

aten = torch.ops.aten
RULES = Rules()
WRITE_THEIR_ARGUMENTS = ("native_batch_norm", "_native_batch_norm_legit")  # the running statistics
LEAST_LOG = -100  # in torch's binary cross entropy
NO_REDUCTION, MEAN, SUM = range(3)


def torchs_own(func: Any) -> Any:
    from torch._decomp import decomposition_table  # It is slow to import, and most functions need none.

    if func not in decomposition_table:
        raise Unsupported
    return decomposition_table[func]


def without_mutation(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Does an operation on lists one tensor at a time, and one in place as a new tensor and a copy."""
    name = func.overloadpacket.__name__
    if name.startswith("_foreach_"):
        return _for_each(name.removeprefix("_foreach_"), args, kwargs)
    outs = [each.name for each in func._schema.arguments if each.is_out]
    if outs:
        targets = [kwargs[each] for each in outs]
        found = func.overloadpacket(*args, **{key: each for key, each in kwargs.items() if key not in outs})
    elif name.endswith("_") and hasattr(aten, name[:-1]):
        targets = [args[0]]
        found = getattr(aten, name[:-1])(*args, **kwargs)
    else:
        raise Unsupported
    for target, values in zip(targets, [found] if len(targets) == 1 else found, strict=True):
        if target.shape != values.shape or not torch.can_cast(values.dtype, target.dtype):
            raise Unsupported("into a tensor of another shape or kind")
        target.copy_(values)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _for_each(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
    found = []
    for place in range(len(args[0])):
        first, *rest = [each[place] if isinstance(each, list | tuple) else each for each in args]
        if name == "norm":
            found.append(torch.linalg.vector_norm(first, *rest, **kwargs))
        elif name.startswith("addc") and len(rest) == 3:
            found.append(getattr(first, name)(*rest[:2], value=rest[2]))
        elif hasattr(first, name):
            found.append(getattr(first, name)(*rest, **kwargs))
        else:
            raise Unsupported
    return None if name.endswith("_") else found


def _count(x: Tensor, dims: Sequence[int] | None) -> int:
    return math.prod(x.shape[dim] for dim in dims) if dims and x.ndim else x.numel()


@RULES.of("addmm")
def _addmm(_: Primitives, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if beta == alpha == 1 and bias.shape == b.shape[1:]:
        return NotImplemented
    return a @ b * alpha + bias * beta if beta else a @ b * alpha


@RULES.of("baddbmm")
def _baddbmm(
    _: Primitives, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return a.bmm(b) * alpha + bias * beta if beta else a.bmm(b) * alpha


RULES["mv"] = lambda _, matrix, vector: (matrix * vector).sum(1)
RULES["dot"] = lambda own, a, b: own.sum_of_squares(a, None, False) if a is b else (a * b).sum()
RULES["addcmul"] = lambda _, x, a, b, value=1: x + a * value * b
RULES["addcdiv"] = lambda _, x, a, b, value=1: x + a * value / b
RULES["stack"] = lambda _, parts, dim=0: torch.cat([each.unsqueeze(dim) for each in parts], dim)
RULES["masked_fill"] = lambda _, x, mask, number: torch.where(mask, _of_type(number, x), x)
RULES["logical_and"] = lambda _, a, b: a.bool() & b.bool()
RULES["logical_or"] = lambda _, a, b: a.bool() | b.bool()
RULES["logical_xor"] = lambda _, a, b: a.bool() ^ b.bool()
RULES["logical_not"] = lambda _, x: x == 0
RULES["isnan"] = lambda _, x: x != x
RULES["isinf"] = lambda _, x: x.abs() == math.inf
RULES["sgn"] = lambda _, x: x.sign()
RULES["atanh"] = lambda _, x: (x.log1p() - (-x).log1p()) * 0.5
RULES["log2"] = lambda _, x: x.log() / math.log(2)
RULES["log10"] = lambda _, x: x.log() / math.log(10)
RULES["tan"] = lambda _, x: x.sin() / x.cos()
RULES["cosh"] = lambda _, x: (x.exp() + (-x).exp()) * 0.5
RULES["sinh"] = lambda _, x: (x.expm1() - (-x).expm1()) * 0.5
RULES["hardtanh"] = lambda _, x, low=-1, high=1: x.clamp(low, high)
RULES["silu"] = lambda _, x: x * x.sigmoid()
RULES["amin"] = lambda _, x, dim=(), keepdim=False: -(-_signed(x)).amax(dim, keepdim)
RULES["argmin"] = lambda _, x, dim=None, keepdim=False: (-_signed(x)).argmax(dim, keepdim)
RULES["any"] = lambda _, x, dim=None, keepdim=False: x.bool().sum(dim, keepdim) > 0
RULES["all"] = lambda _, x, dim=None, keepdim=False: (x == 0).sum(dim, keepdim) == 0
RULES["_is_all_true"] = lambda _, x: x.all()
RULES["_is_any_true"] = lambda _, x: x.any()


# Torch has rules for these too, but they take a second to import.
RULES["isposinf"] = lambda _, x: x == math.inf
RULES["isneginf"] = lambda _, x: x == -math.inf
RULES["nansum"] = lambda _, x, dim=None, keepdim=False, dtype=None: x.where(x == x, 0).sum(
    dim, keepdim, dtype=dtype
)
RULES["leaky_relu"] = lambda _, x, slope=0.01: x.where(x > 0, x * slope)
RULES["leaky_relu_backward"] = lambda _, gradient, x, slope, __: gradient.where(x > 0, gradient * slope)
RULES["softplus"] = lambda _, x, beta=1, limit=20: x.where(x * beta > limit, (x * beta).exp().log1p() / beta)


@RULES.of("softplus_backward")
def _softplus_backward(_: Primitives, gradient: Tensor, x: Tensor, beta: float, limit: float) -> Tensor:
    return gradient.where(x * beta > limit, gradient * (x * beta).sigmoid())


@RULES.of("silu_backward")
def _silu_backward(_: Primitives, gradient: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return gradient * gate * (x * (1 - gate) + 1)


@RULES.of("elu")
def _elu(_: Primitives, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return _times(x.where(x > 0, _times(_times(x, input_scale).expm1(), alpha)), scale)


@RULES.of("elu_backward")
def _elu_backward(
    _: Primitives,
    gradient: Tensor,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    x: Tensor,
) -> Tensor:
    below = x + alpha * scale if is_result else _times(_times(x, input_scale).exp(), alpha * scale)
    return _times(gradient, scale).where(x > 0, gradient * _times(below, input_scale))


@RULES.of("gelu")
def _gelu(_: Primitives, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate != "none":
        return torchs_own(aten.gelu.default)(x, approximate=approximate)
    return x * _normal_below(x)


@RULES.of("gelu_backward")
def _gelu_backward(_: Primitives, gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate != "none":
        return torchs_own(aten.gelu_backward.default)(gradient, x, approximate=approximate)
    return gradient * (_normal_below(x) + x * (x * x * -0.5).exp() * (1 / math.sqrt(math.tau)))


def _normal_below(x: Tensor) -> Tensor:
    """Returns the probability that a standard normal draw is below x."""
    return ((x * math.sqrt(0.5)).erf() + 1) * 0.5


@RULES.of("nan_to_num")
def _nan_to_num(_: Primitives, x: Tensor, nan: Any = None, high: Any = None, low: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x
    most = torch.finfo(x.dtype).max
    found = x.masked_fill(x.isnan(), nan or 0)
    found = found.masked_fill(x.isposinf(), most if high is None else high)
    return found.masked_fill(x.isneginf(), -most if low is None else low)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _of_type(number: Tensor | float, like: Tensor) -> Tensor:
    return number.to(like.dtype) if isinstance(number, Tensor) else like.new_full((), number)


def _signed(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.long()


@RULES.of("max")
def _max(_: Primitives, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amax() if dim is None else (x.amax(dim, keepdim), _signed(x).argmax(dim, keepdim))


@RULES.of("min")
def _min(_: Primitives, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amin() if dim is None else (x.amin(dim, keepdim), _signed(x).argmin(dim, keepdim))


@RULES.of("sum")
def _sum(_: Primitives, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return NotImplemented if dtype in (None, x.dtype) else x.to(dtype).sum(dim, keepdim)


@RULES.of("mean")
def _mean(_: Primitives, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=dtype) / _count(x, dim)


@RULES.of("var")
def _var(
    own: Primitives, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    squares = own.sum_of_squares(x - x.mean(dim, True), dim, keepdim)
    return squares / max(0, _count(x, dim) - (1 if correction is None else correction))


RULES["std"] = lambda own, *args, **kwargs: _var(own, *args, **kwargs).sqrt()


@RULES.of("var_mean")
def _var_mean(own: Primitives, x: Tensor, dim: Any = None, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _var(own, x, dim, **kwargs), x.mean(dim, kwargs.get("keepdim", False))


@RULES.of("linalg_vector_norm")
def _norm(
    own: Primitives, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if order == 2:
        return own.sum_of_squares(x, dim, keepdim).sqrt()
    if math.isinf(order):
        return x.abs().amax(dim or (), keepdim) if order > 0 else x.abs().amin(dim or (), keepdim)
    if order == 0:
        return (x != 0).sum(dim, keepdim)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


@RULES.of("_softmax")
def _softmax(_: Primitives, x: Tensor, dim: int, __: bool) -> Tensor:
    odds = (x - x.amax(dim, True)).exp()
    return odds / odds.sum(dim, True)


@RULES.of("_log_softmax")
def _log_softmax(_: Primitives, x: Tensor, dim: int, __: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


@RULES.of("logsumexp")
def _logsumexp(_: Primitives, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    highest = x.amax(dim, True)
    highest = highest.masked_fill(highest.isinf(), 0)
    total = (x - highest).exp().sum(dim, keepdim)
    return total.log() + highest.reshape(total.shape)


@RULES.of("_softmax_backward_data")
def _softmax_backward(_: Primitives, gradient: Tensor, y: Tensor, dim: int, __: Any) -> Tensor:
    return y * (gradient - (gradient * y).sum(dim, True))


@RULES.of("_log_softmax_backward_data")
def _log_softmax_backward(_: Primitives, gradient: Tensor, y: Tensor, dim: int, __: Any) -> Tensor:
    return gradient - y.exp() * gradient.sum(dim, True)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NO_REDUCTION:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


RULES["mse_loss"] = lambda _, x, target, reduction=MEAN: _reduced((x - target).square(), reduction)


@RULES.of("mse_loss_backward")
def _mse_backward(_: Primitives, gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (2 / x.numel() if reduction == MEAN else 2) * gradient


@RULES.of("huber_loss")
def _huber(_: Primitives, x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1) -> Tensor:
    size = (x - target).abs()
    return _reduced(torch.where(size < delta, size * size * 0.5, (size - delta / 2) * delta), reduction)


@RULES.of("huber_loss_backward")
def _huber_backward(
    _: Primitives, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    return _times((x - target).clamp(-delta, delta) * gradient, 1 / x.numel() if reduction == MEAN else 1)


@RULES.of("binary_cross_entropy")
def _binary_cross_entropy(
    own: Primitives, x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN
) -> Tensor:
    own.require((x >= 0) & (x <= 1), RuntimeError, "A probability is not between 0 and 1")
    losses = (target - 1) * (-x).log1p().clamp(min=LEAST_LOG) - target * x.log().clamp(min=LEAST_LOG)
    return _reduced(_affine(losses, weight, None), reduction)


def _standardize(own: Primitives, x: Tensor, dims: list[int], epsilon: float) -> tuple[Tensor, ...]:
    """Returns the standardized values, their mean, their variance and one over their deviation."""
    mean = x.mean(dims, True)
    centred = x - mean
    variance = own.sum_of_squares(centred, dims, True) / _count(x, dims)
    factor = (variance + epsilon).rsqrt()
    return centred * factor, mean, variance, factor


def _standardize_backward(gradient: Tensor, standard: Tensor, factor: Tensor, dims: list[int]) -> Tensor:
    return (gradient - gradient.mean(dims, True) - standard * (gradient * standard).mean(dims, True)) * factor


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        x = x * weight
    return x if bias is None else x + bias


@RULES.of("native_layer_norm")
def _layer_norm(own: Primitives, x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> Any:
    standard, mean, _, factor = _standardize(own, x, list(range(-len(shape), 0)), epsilon)
    return _affine(standard, weight, bias), mean, factor


@RULES.of("native_layer_norm_backward")
def _layer_norm_backward(
    _: Primitives,
    gradient: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    factor: Tensor,
    weight: Any,
    *__: Any,
) -> Any:
    standard = (x - mean) * factor
    dims = list(range(-len(shape), 0))
    at_input = _standardize_backward(_affine(gradient, weight, None), standard, factor, dims)
    return at_input, (gradient * standard).reshape(-1, *shape).sum(0), gradient.reshape(-1, *shape).sum(0)


def _by_channel(values: Tensor | None, x: Tensor) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


@RULES.of("native_batch_norm")
def _batch_norm(
    own: Primitives,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Any:
    affine = _by_channel(weight, x), _by_channel(bias, x)
    if not training:
        factor = _by_channel((running_variance + epsilon).rsqrt(), x)
        return _affine((x - _by_channel(running_mean, x)) * factor, *affine), None, None
    dims = [0, *range(2, x.ndim)]
    standard, mean, variance, factor = _standardize(own, x, dims, epsilon)
    if running_mean is not None:
        count = _count(x, dims)
        running_mean.lerp_(mean.flatten(), momentum)
        running_variance.lerp_(variance.flatten() * (count / (count - 1)), momentum)
    return _affine(standard, *affine), mean.flatten(), factor.flatten()


@RULES.of("native_batch_norm_backward")
def _batch_norm_backward(
    _: Primitives,
    gradient: Tensor,
    x: Tensor,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    mean: Tensor,
    factor: Tensor,
    training: bool,
    epsilon: float,
    __: Any,
) -> Any:
    if not training:
        mean = running_mean
        factor = (running_variance + epsilon).rsqrt()
    dims = [0, *range(2, x.ndim)]
    standard = (x - _by_channel(mean, x)) * _by_channel(factor, x)
    at_weight = (gradient * standard).sum(dims)
    at_bias = gradient.sum(dims)
    if training:
        count = _count(x, dims)
        gradient = gradient - _by_channel(at_bias / count, x) - standard * _by_channel(at_weight / count, x)
    return gradient * _by_channel(_affine(factor, weight, None), x), at_weight, at_bias
