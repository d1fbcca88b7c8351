"""C for the operations that take each entry by itself."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.rl.c_export.arrays import Array, NoC, c_type, suffix, without_data
from harness.rl.c_export.function import OUT_OF_RANGE, Function, Value

# In a formula, a, b and c are the operands, and f is what ends the name of a math function for their type.
LIBRARY = "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log log10"
LIBRARY += " log1p log2 sin sinh sqrt tan tanh trunc"
COMPARISONS = {
    "eq": "{a} == {b}",
    "ne": "{a} != {b}",
    "lt": "{a} < {b}",
    "le": "{a} <= {b}",
    "gt": "{a} > {b}",
    "ge": "{a} >= {b}",
}
LOGIC = {
    "logical_and": "{a} && {b}",
    "logical_or": "{a} || {b}",
    "logical_xor": "{a} != {b}",
    "logical_not": "!{a}",
}
FOR_ALL_TYPES = {
    **COMPARISONS,
    **LOGIC,
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "neg": "-{a}",
    "relu": "{a} < 0 ? 0 : {a}",
    "sign": "({a} > 0) - ({a} < 0)",
    "where": "{a} != 0 ? {b} : {c}",
}
FOR_FLOATS = {
    **FOR_ALL_TYPES,
    **{name: name + "{f}({a})" for name in LIBRARY.split()},
    "abs": "fabs{f}({a})",
    "atan2": "atan2{f}({a}, {b})",
    "fmax": "fmax{f}({a}, {b})",
    "fmin": "fmin{f}({a}, {b})",
    "hypot": "hypot{f}({a}, {b})",
    "pow": "pow{f}({a}, {b})",
    "round": "rint{f}({a})",
    "reciprocal": "1 / {a}",
    "rsqrt": "1 / sqrt{f}({a})",
    "sigmoid": "1 / (1 + exp{f}(-{a}))",
    "maximum": "{a} > {b} || isnan({a}) ? {a} : {b}",
    "minimum": "{a} < {b} || isnan({a}) ? {a} : {b}",
    "isnan": "isnan({a}) != 0",
    "isinf": "isinf({a}) != 0",
    "signbit": "signbit({a}) != 0",
    "div": "{a} / {b}",
    "div_trunc": "trunc{f}({a} / {b})",
    "div_floor": "rint{f}(({a} - fmod{f}({a}, {b})) / {b}) - (fmod{f}({a}, {b}) * copysign{f}(1, {b}) < 0)",
    "fmod": "fmod{f}({a}, {b})",
    "remainder": "fmod{f}({a}, {b}) + (fmod{f}({a}, {b}) * copysign{f}(1, {b}) < 0 ? {b} : 0)",
}
INTEGER_DIVISIONS = {
    "div_trunc": "{a} / {b}",
    "div_floor": "{a} / {b} - ({a} % {b} != 0 && ({a} < 0) != ({b} < 0))",
    "fmod": "{a} % {b}",
    "remainder": "{a} % {b} + ({a} % {b} != 0 && ({a} < 0) != ({b} < 0) ? {b} : 0)",
}
FOR_INTEGERS = {
    **FOR_ALL_TYPES,
    **INTEGER_DIVISIONS,
    **dict.fromkeys(["ceil", "floor", "round", "trunc"], "{a}"),
    **dict.fromkeys(["isnan", "isinf"], "0 * {a}"),
    "abs": "{a} < 0 ? -{a} : {a}",
    "maximum": "{a} > {b} ? {a} : {b}",
    "minimum": "{a} < {b} ? {a} : {b}",
    "signbit": "{a} < 0",
    "bitwise_and": "{a} & {b}",
    "bitwise_or": "{a} | {b}",
    "bitwise_xor": "{a} ^ {b}",
    "bitwise_not": "~{a}",
}
PREDICATES = (*COMPARISONS, "isnan", "isinf", "signbit")


def formula(name: str, dtype: torch.dtype, *variables: str) -> str:
    """Returns the expression for an operation on variables of this type."""
    formulas = FOR_FLOATS if dtype.is_floating_point else FOR_INTEGERS
    if name == "bitwise_not" and dtype == torch.bool:
        name = "logical_not"
    if name not in formulas:
        raise NoC(f"with {dtype}")
    return formulas[name].format(f=suffix(dtype), **dict(zip("abc", variables, strict=False)))


def store(function: Function, array: Array, indices: Sequence[str], expression: str) -> None:
    """Sets an entry to the result of a formula."""
    if array.dtype == torch.bool:
        expression = f"({expression}) != 0"
    elif not array.dtype.is_floating_point:
        expression = f"({c_type(array.dtype)})({expression})"
    function.line(f"{array.at(indices)} = {expression};")


def apply(name: str, function: Function, like: Tensor, *operands: Value) -> Array:
    """Writes one operation, whose result has the shape and the type of `like`."""
    dtype = like.dtype
    if name in LOGIC:
        dtype = torch.bool
    elif name in PREDICATES:
        dtype = torch.result_type(without_data(operands[0]), without_data(operands[-1]))
    result = function.new(like.shape, like.dtype)
    with function.loops(like.shape) as indices:
        variables = []
        for letter, operand in zip("abc", operands, strict=False):
            variables.append(
                function.assign(letter, dtype, function.read(operand, like.shape, indices, dtype))
            )
        if name in INTEGER_DIVISIONS and not dtype.is_floating_point:
            dividend, divisor = variables
            function.fail_if(f"{divisor} == 0 || ({divisor} == -1 && {dividend} == INT64_MIN)", OUT_OF_RANGE)
        store(function, result, indices, formula(name, dtype, *variables))
    return result


def round_to_half(function: Function, array: Array) -> Array:
    """Rounds floats to the nearest float16, which has 11 binary digits and no step below 2**-24."""
    result = function.new(array.shape, array.dtype)
    with function.loops(array.shape) as indices:
        number = function.assign("a", torch.float32, array.at(indices))
        exponent = f"fminf(fmaxf(logbf({number}), -14), 15)"
        step = function.assign("b", torch.float32, f"ldexpf(1, (int){exponent} - 10)")
        function.assign("a", torch.float32, f"rintf({number} / {step}) * {step}")
        store(function, result, indices, f"fabsf({number}) > 65504 ? {number} * INFINITY : {number}")
    return result


def _add(name: str, function: Function, like: Tensor, first: Value, second: Value, alpha: float = 1) -> Array:
    if alpha != 1:
        second = apply("mul", function, like, second, alpha)
    return apply(name, function, like, first, second)


def _divide(
    function: Function, like: Tensor, first: Value, second: Value, rounding_mode: str | None = None
) -> Array:
    return apply(f"div_{rounding_mode}" if rounding_mode else "div", function, like, first, second)


def _power(function: Function, like: Tensor, base: Value, exponent: Value) -> Array:
    """Multiplies out a small whole power, as torch does."""
    most = 3 if like.dtype.is_floating_point else 63
    if isinstance(exponent, int | float) and exponent in range(1, most + 1):
        result = function.clone(base, like.dtype)
        for _ in range(int(exponent) - 1):
            result = apply("mul", function, like, result, base)
        return result
    return apply("pow", function, like, base, exponent)


def _round(function: Function, like: Tensor, values: Array, decimals: int = 0) -> Array:
    if not decimals:
        return apply("round", function, like, values)
    scaled = apply("mul", function, like, values, 10.0**decimals)
    return apply("div", function, like, apply("round", function, like, scaled), 10.0**decimals)


def _clamp(function: Function, like: Tensor, values: Value, min: Value = None, max: Value = None) -> Array:
    if min is not None:
        values = apply("maximum", function, like, values, min)
    if max is not None:
        values = apply("minimum", function, like, values, max)
    return values


def _convert(function: Function, like: Tensor, values: Array, *_: Any, **__: Any) -> Array:
    return values if values.dtype == like.dtype else function.clone(values, like.dtype)


OPERATIONS = {
    **{name: partial(apply, name) for name in {*FOR_FLOATS, *FOR_INTEGERS}},
    "add": partial(_add, "add"),
    "sub": partial(_add, "sub"),
    "div": _divide,
    "truediv": _divide,  # These three are Python's own, on what `item()` gave.
    "floordiv": partial(apply, "div_floor"),
    "mod": partial(apply, "remainder"),
    "floor_divide": partial(apply, "div_floor"),
    "pow": _power,
    "round": _round,
    "clamp": _clamp,
    "_to_copy": _convert,
    "sym_float": _convert,
    "convert_element_type": _convert,
}
