"""Turns each of torch's primitive operations into steps. All others are first decomposed into these."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.compiler.steps import (
    DOUBLES,
    Call,
    Elementwise,
    Node,
    Step,
    Unsupported,
    View,
    elementwise,
    load,
    temporary,
)

BOOL = np.dtype(bool)
FLOAT = np.dtype(np.float32)
DOUBLE = np.dtype(np.float64)
LONG = np.dtype(np.int64)


class Value:
    """An expression with its type, on which Python's operators make larger ones."""

    def __init__(self, node: Node, dtype: np.dtype) -> None:
        self.node = node
        self.dtype = dtype

    def apply(self, name: str, *others: "Value | float") -> "Value":
        nodes = [each.node if isinstance(each, Value) else value(each, self.dtype).node for each in others]
        return Value(Node(name, self.node.is_double, (self.node, *nodes)), self.dtype)

    def to(self, dtype: np.dtype) -> "Value":
        """Returns the value as torch would convert it."""
        if dtype == self.dtype:
            return self
        found = self
        if dtype == BOOL:
            found = found.apply("ne", 0)
        elif dtype.kind != "f" and self.dtype.kind == "f":
            found = found.apply("trunc")
        elif dtype.kind == "f" and self.dtype.kind == "i":
            found += 0  # An integer has no negative zero.
        if not np.can_cast(self.dtype, dtype):
            found = found.wrapped(dtype)
        return found.held_as(dtype)

    def held_as(self, dtype: np.dtype) -> "Value":
        """Returns the same number in the register of this type."""
        node = self.node
        is_double = dtype in DOUBLES
        if is_double != node.is_double:
            node = Node("widen" if is_double else "narrow", is_double, (node,))
        return Value(node, dtype)

    def wrapped(self, dtype: np.dtype) -> "Value":
        """Returns the value as it overflows in a short type of integer."""
        if dtype.kind not in "iu" or dtype == LONG:
            return self
        span = 2.0 ** (8 * dtype.itemsize)
        wide = self.held_as(DOUBLE)
        return (wide - ((wide - int(np.iinfo(dtype).min)) / span).apply("floor") * span).held_as(self.dtype)

    def __add__(self, other: "Value | float") -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.apply("div", other)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __rsub__(self, other: float) -> "Value":
        return value(other, self.dtype) - self

    def __rtruediv__(self, other: float) -> "Value":
        return value(other, self.dtype) / self


def value(operand: View | float, dtype: np.dtype) -> Value:
    """Returns a tensor's entries or a number, converted to this type."""
    if isinstance(operand, View):
        return Value(load(operand), operand.buffer.dtype).to(dtype)
    if isinstance(operand, complex):
        raise Unsupported("on a complex number")
    if dtype == BOOL:
        operand = bool(operand)
    elif dtype.kind != "f":
        operand = np.array(int(operand)).astype(dtype).item()  # It overflows as in torch.
    return Value(Node("constant", dtype in DOUBLES, value=float(operand)), dtype)


def _times(term: Value, factor: float) -> Value:
    return term if factor == 1 else term * factor


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if not rounding_mode:
        return a / b
    return (a.held_as(DOUBLE) / b.held_as(DOUBLE)).apply(rounding_mode).held_as(a.dtype)


def _remainder(a: Value, b: Value, rounding_mode: str) -> Value:
    wide = a.held_as(DOUBLE)
    divisor = b.held_as(DOUBLE)
    return (wide - (wide / divisor).apply(rounding_mode) * divisor).held_as(a.dtype)


def _power(base: Value, exponent: Value) -> Value:
    if exponent.node.name == "constant" and exponent.node.value in POWERS:
        return POWERS[exponent.node.value](base)
    found = base.apply("pow", exponent)
    return found if base.dtype.kind == "f" else found.apply("round")


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if low:
        x = x.apply("maximum", low)
    return x.apply("minimum", high) if high else x


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """Goes from the nearer end, as torch does, so that a weight of 1 gives the very end."""
    way = end - start
    if weight.node.name == "constant" and start.dtype.type(weight.node.value) < 0.5:
        return start + way * weight
    return weight.apply("lt", 0.5).apply("where", start + way * weight, end - way * (1 - weight))


def _erf(x: Value) -> Value:
    if x.node.is_double:
        raise Unsupported("in float64")
    return x.apply("erf")


def _logical(name: str) -> Callable[..., Value]:
    def formula(a: Value, b: Value | float = 0) -> Value:
        if a.dtype != BOOL:
            raise Unsupported("on integers")
        return a.apply(name, b)

    return formula


def _instruction(name: str) -> Callable[..., Value]:
    return lambda first, *others: first.apply(name, *others)


POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: 1 / x.apply("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
SAME_NAMES = (
    "mul",
    "neg",
    "abs",
    "sqrt",
    "floor",
    "trunc",
    "round",
    "maximum",
    "minimum",
    "relu",
    "sin",
    "cos",
)
# Each is given its positional arguments in the type that it computes in.
FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: _instruction(name) for name in SAME_NAMES},
    **{name: _instruction(name) for name in ("eq", "ne", "lt", "le")},
    "gt": lambda a, b: b.apply("lt", a),
    "ge": lambda a, b: b.apply("le", a),
    "add": lambda a, b, alpha=1: a + _times(b, alpha),
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _times(a, alpha),
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": lambda a, b: _remainder(a, b, "floor"),
    "fmod": lambda a, b: _remainder(a, b, "trunc"),
    "pow": _power,
    "ceil": lambda x: -(-x).apply("floor"),
    "sign": lambda x: (-x).apply("lt", 0) - x.apply("lt", 0),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": POWERS[-0.5],
    "exp": _instruction("exponential"),
    "log": _instruction("logarithm"),
    "expm1": _instruction("exp_less_one"),
    "log1p": _instruction("log_one_plus"),
    "tanh": _instruction("hyperbolic_tangent"),
    "sigmoid": lambda x: 1 / ((-x).apply("exponential") + 1),
    "erf": _erf,
    "clamp": _clamp,
    "clamp_min": _instruction("maximum"),
    "clamp_max": _instruction("minimum"),
    "lerp": _lerp,
    "hardshrink": lambda x, limit=0.5: x.apply("shrink", limit),
    "threshold_backward": _instruction("threshold"),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "bitwise_and": _logical("minimum"),
    "bitwise_or": _logical("maximum"),
    "bitwise_xor": _logical("ne"),
    "bitwise_not": _logical("eq"),
}
MAY_OVERFLOW = ("add", "sub", "rsub", "mul", "pow", "div", "floor_divide", "remainder", "fmod")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def formula(name: str, out: View, dtype: np.dtype, arguments: Sequence[Any], keywords: Any) -> list[Step]:
    """Returns the step of an elementwise operation that computes in `dtype`."""
    if name == "round" and keywords:
        raise Unsupported("with decimals")
    wide = np.dtype(np.int32) if dtype == np.int16 else dtype  # A float cannot hold a product of two.
    operands = [None if each is None else value(each, dtype).held_as(wide) for each in arguments]
    found = FORMULAS[name](*operands, **keywords)
    if dtype.kind in "iu" and name in MAY_OVERFLOW:
        found = found.apply("exact")
    if name not in COMPARISONS:
        found = found.apply("ne", 0) if dtype == BOOL and name == "add" else found.wrapped(dtype)
    return [elementwise(out, found.held_as(out.buffer.dtype).node)]


def copy(out: View, source: View | float) -> list[Step]:
    return [elementwise(out, value(source, out.buffer.dtype).node)]


def require(holds: View, fault: int) -> list[Step]:
    """Returns the step that ends the program, with this number, unless all entries are true."""
    entries = load(holds.permuted(holds.memory_order()).flat())
    return [Elementwise(None, holds.count, Node("require", entries.is_double, (entries,), value=fault))]


def draw(out: View, key: View, number: int) -> list[Step]:
    return [Call("draw", out, (key,), (number,))]


def _where(out: View, condition: View, a: View, b: View) -> list[Step]:
    dtype = out.buffer.dtype
    chosen = value(condition, BOOL).held_as(dtype).apply("where", value(a, dtype), value(b, dtype))
    return [elementwise(out, chosen.node)]


def _arange(out: View, *bounds: float, **_: Any) -> list[Step]:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    found = Value(Node("position", True), DOUBLE) * step + start
    return [elementwise(out, found.to(out.buffer.dtype).node)]


def _cat(out: View, parts: Sequence[View], dim: int = 0) -> list[Step]:
    steps = []
    offset = out.offset
    _, stride = out.axes[dim]
    for part in parts:
        if part.count:
            axes = list(out.axes)
            axes[dim] = part.shape[dim], stride
            steps += copy(View(out.buffer, offset, tuple(axes)), part)
            offset += part.shape[dim] * stride
    return steps


def _as_dense(view: View, dtype: np.dtype, steps: list[Step]) -> View:
    """Returns the view if it is dense and of this type, and else adds the step that copies it so."""
    if view.is_dense and view.buffer.dtype == dtype:
        return view
    copied = temporary(view.shape, dtype)
    steps += copy(copied, view)
    return copied


def _through_dense(out: View, dtype: np.dtype, make: Callable[[View], list[Step]]) -> list[Step]:
    """Returns the steps that `make` gives for a dense result of this type, which then goes to `out`."""
    if out.is_dense and out.buffer.dtype == dtype:
        return make(out)
    made = temporary(out.shape, dtype)
    return make(made) + copy(out, made)


def _product(out: View, a: View, b: View, *bias: View) -> list[Step]:
    if out.buffer.dtype != FLOAT:
        raise Unsupported(f"in {out.buffer.dtype}")
    if not a.count:
        return copy(out, bias[0] if bias else 0)
    steps: list[Step] = []
    reads = a, b, *(_as_dense(each, FLOAT, steps) for each in bias)
    return steps + _through_dense(out, FLOAT, lambda made: [Call("product", made, reads)])


def _batched_product(out: View, a: View, b: View) -> list[Step]:
    steps = []
    for place in range(out.shape[0]):
        matrices = [
            View(each.buffer, each.offset + place * each.axes[0][1], each.axes[1:]) for each in (out, a, b)
        ]
        steps += _product(*matrices)
    return steps


def _along(kind: str, out: View, source: View, dims: Sequence[int] | int | None) -> list[Step]:
    """Returns the steps of a kernel that goes along some axes of `source`, or along all."""
    rank = len(source.axes)
    if isinstance(dims, int):
        dims = [dims]
    along = sorted({dim % rank for dim in dims}) if dims and rank else list(range(rank))
    others = [axis for axis in range(rank) if axis not in along]
    keeps_shape = kind in ("cumsum", "argsort")
    if not keeps_shape:
        kept = iter(out.axes if len(out.axes) < rank else [out.axes[axis] for axis in others])
        out = View(
            out.buffer, out.offset, tuple((1, 0) if axis in along else next(kept) for axis in range(rank))
        )

    # The kernel needs those axes side by side. Where memory has them so, nothing is copied.
    order = list(range(rank)) if kind == "argmax" and len(along) > 1 else source.memory_order()
    order = [axis for axis in order if source.shape[axis] != 1]
    places = [place for place, axis in enumerate(order) if axis in along]
    if places and places[-1] - places[0] >= len(places):
        order.sort(key=lambda axis: axis in along)
        places = list(range(len(order) - len(places), len(order)))
    sizes = [source.shape[axis] for axis in order]
    first = places[0] if places else len(order)
    end = first + len(places)
    numbers = math.prod(sizes[:first]), math.prod(sizes[first:end]), math.prod(sizes[end:])

    is_float = FLOAT in (source.buffer.dtype, out.buffer.dtype) and DOUBLE not in (
        source.buffer.dtype,
        out.buffer.dtype,
    )
    dtype = FLOAT if is_float else DOUBLE
    steps: list[Step] = []
    reads = (_as_dense(source.permuted(order), dtype, steps),)
    result = LONG if kind.startswith("arg") else dtype
    return steps + _through_dense(
        out.permuted(order), result, lambda made: [Call(f"{kind}_along", made, reads, numbers)]
    )


def _reduction(kind: str) -> Callable[..., list[Step]]:
    return lambda out, source, dim=None, *_, **__: _along(kind, out, source, dim)


def _take(out: View, source: View, offsets: View) -> list[Step]:
    steps: list[Step] = []
    source = _as_dense(source, source.buffer.dtype, steps)
    taken = Node("take", source.buffer.dtype in DOUBLES, (value(offsets, LONG).node,), source)
    return [*steps, elementwise(out, taken)]


def _take_rows(out: View, source: View, rows: View) -> list[Step]:
    steps: list[Step] = []
    reads = _as_dense(rows, LONG, steps), _as_dense(source, FLOAT, steps)
    numbers = out.count // rows.count, False
    return steps + _through_dense(out, FLOAT, lambda made: [Call("gather", made, reads, numbers)])


def _put(out: View, source: View, offsets: View, values: View, accumulate: bool = False) -> list[Step]:
    """Puts single values, or whole rows if there are more values than offsets."""
    dtype = FLOAT if out.buffer.dtype == FLOAT else DOUBLE
    width = values.count // max(offsets.count, 1)
    steps: list[Step] = []
    reads = _as_dense(offsets, LONG, steps), _as_dense(values, dtype, steps)

    def scatter(made: View) -> list[Step]:
        return [*copy(made, source), Call("scatter", made, reads, (width, accumulate))]

    return steps + _through_dense(out, dtype, scatter)


def _filling(number: float) -> Callable[..., list[Step]]:
    return lambda out, *_, **__: copy(out, number)


# Each is given its result's view, and then the operation's own arguments.
RULES: dict[str, Callable[..., list[Step]]] = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _filling(0)),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", "empty_permuted"), _filling(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filling(1)),
    **dict.fromkeys(("full", "full_like", "fill"), lambda out, _, number, **__: copy(out, number)),
    **dict.fromkeys(("clone", "_to_copy", "scalar_tensor"), lambda out, source, **_: copy(out, source)),
    "new_full": lambda out, _, __, number, **___: copy(out, number),
    "arange": _arange,
    "where": _where,
    "cat": _cat,
    "mm": _product,
    "addmm": lambda out, bias, a, b: _product(out, a, b, bias),
    "bmm": _batched_product,
    "sum": _reduction("sum"),
    "prod": _reduction("prod"),
    "amax": _reduction("max"),
    "argmax": _reduction("argmax"),
    "cumsum": _reduction("cumsum"),
    "squares": _reduction("squares"),
    "argsort": _reduction("argsort"),
    "take": _take,
    "take_rows": _take_rows,
    "put": _put,
}
