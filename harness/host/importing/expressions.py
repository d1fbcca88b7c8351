"""Reads Python expressions as data. Whatever is more than literals and plain arithmetic becomes `Code`."""

import ast
import operator
import warnings
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from harness.errors import Refused
from harness.host.importing.values import ANY_KEYS, Code, is_class, members, merged, require_small

ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
LARGEST_NUMBER = 1e18
LARGEST_POWER = 64
LONGEST_REPEAT = 100
LONGEST_TEXT = 1000


def parse(text: str, mode: str = "exec") -> Any:
    """Returns the syntax tree, or raises Refused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode=mode)
    except SyntaxError as error:
        raise Refused(f"At line {error.lineno or 1}, it is not valid Python: {error.msg}.") from error
    except (MemoryError, RecursionError) as error:
        raise Refused("It has an expression that is nested too deeply.") from error


def from_text(text: str) -> Any:
    """Returns the value of a text that RL Zoo would pass to `eval`, such as `dict(net_arch=[64, 64])`."""
    try:
        value = Expressions().value(parse(text.strip(), "eval").body)
    except (Refused, RecursionError):
        return Code(text)
    require_small(value)
    return value


def last_name(node: ast.expr) -> str:
    """Returns `c` for both `c` and `a.b.c`, and an empty text for any other expression."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def part_of(node: ast.expr, *wholes: Any) -> Code:
    """Returns an unknown value that may be, or hold, what is within these."""
    parts = [each for whole in wholes for each in ([whole] if isinstance(whole, Code) else members(whole))]
    return Code(ast.unparse(node), holds=tuple(parts))


class Expressions:
    def __init__(self) -> None:
        self.names: ChainMap[str, Any] = ChainMap()

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str()):
                return node.value
            case ast.List():
                return [self.value(each) for each in node.elts]
            case ast.Tuple():
                return tuple(self.value(each) for each in node.elts)
            case ast.Dict():
                return self._dict(node)
            case ast.Name():
                return self.names[node.id] if node.id in self.names else self.code(node)
            case ast.Attribute():
                return self.attribute(node)
            case ast.Subscript():
                return self._item(node)
            case ast.Call():
                return self.call(node)
            case ast.UnaryOp(op=ast.USub()):
                operand = self.value(node.operand)
                return -operand if is_number(operand) else self.code(node)
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.BoolOp(op=ast.Or()):
                return self._first_true(node)
            case ast.JoinedStr():
                return self._text(node)
        return self.unfollowed(node)

    def unfollowed(self, node: ast.expr) -> Code:
        return self.code(node)

    def entries(self, value: Any) -> Any:
        """Returns what a subscript of the value looks into."""
        return value

    def code(self, node: ast.expr) -> Code:
        return Code(ast.unparse(node))

    def key(self, node: ast.expr) -> Any:
        """Returns the key of a dict that the expression stands for, or `Code` if that may be any text."""
        value = self.value(node)
        if isinstance(value, Code) and not is_class(value):
            return value
        return value if isinstance(value, str | int) else ast.unparse(node)

    def attribute(self, node: ast.Attribute) -> Any:
        return self.code(node)

    def call(self, node: ast.Call) -> Any:
        name = last_name(node.func)
        arguments = [self.value(each) for each in node.args]
        if name == "dict" and all(isinstance(each, dict) for each in arguments):
            return merged(arguments[0] if arguments else {}, self.keywords(node), node.lineno)
        if name in ("int", "float") and len(arguments) == 1:
            try:
                return int(arguments[0]) if name == "int" else float(arguments[0])
            except (OverflowError, TypeError, ValueError):
                return self.code(node)
        return part_of(node, *map(self.entries, arguments), self.keywords(node))

    def keywords(self, node: ast.Call) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in node.keywords:
            found |= {each.arg: self.value(each.value)} if each.arg else self.spread(each.value)
        return found

    def spread(self, node: ast.expr) -> dict[str, Any]:
        """Returns the entries that `**` would take from an expression."""
        value = self.entries(self.value(node))
        return value if isinstance(value, dict) else self.unknown_entries(node, value)

    def unknown_entries(self, node: ast.expr, whole: Any) -> dict[str, Any]:
        """Returns a dict that may have the parts of a value, under any keys."""
        return {f"{ANY_KEYS}{node.lineno}": part_of(node, whole)}

    def missing(self, node: ast.expr, owner: dict[str, Any], key: Any) -> Code:
        """Returns the value of an entry that a dict is not known to have."""
        return self.code(node)

    def _dict(self, node: ast.Dict) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            name: Any = self.key(key) if key else None
            if not key:
                found = merged(found, self.spread(value), value.lineno)
            elif isinstance(name, Code):
                found = merged(found, self.unknown_entries(value, (self.value(value),)), key.lineno)
            else:
                found[name] = self.value(value)
        return found

    def _item(self, node: ast.Subscript) -> Any:
        owner = self.entries(self.value(node.value))
        key = self.key(node.slice)
        if not isinstance(owner, dict) or isinstance(key, Code):
            return part_of(node, owner)
        return owner[key] if key in owner else self.missing(node, owner, key)

    def _arithmetic(self, node: ast.BinOp) -> Any:
        left = self.value(node.left)
        right = self.value(node.right)
        if isinstance(node.op, ast.BitOr) and isinstance(left, dict) and isinstance(right, dict):
            return merged(left, right, node.right.lineno)
        if isinstance(node.op, ast.Mult) and isinstance(left, list) and type(right) is int:
            is_short = 0 <= len(left) * right <= LONGEST_REPEAT
            return left * right if is_short and left else part_of(node, left)
        is_small = all(is_number(each) and abs(each) <= LARGEST_NUMBER for each in (left, right))
        if not is_small or type(node.op) not in ARITHMETIC:
            return part_of(node, left, right)
        if isinstance(node.op, ast.Pow) and abs(right) > LARGEST_POWER:
            return self.code(node)
        try:
            result = ARITHMETIC[type(node.op)](left, right)
        except ArithmeticError:
            return self.code(node)
        return result if is_number(result) else self.code(node)

    def _first_true(self, node: ast.BoolOp) -> Any:
        for place, each in enumerate(node.values, 1):
            value = self.value(each)
            if isinstance(value, Code):
                rest = self.unfollowed(ast.Tuple(node.values[place:], ast.Load()))
                return Code(ast.unparse(node), holds=(value, rest))
            if value:
                break
        return value

    def _text(self, node: ast.JoinedStr) -> Any:
        pieces = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue) and not part.format_spec and part.conversion < 0:
                pieces.append(self.value(part.value))
            else:
                pieces.append(self.value(part))
        if not all(isinstance(each, str) for each in pieces):
            return self.code(node)
        text = "".join(pieces)
        return text if len(text) <= LONGEST_TEXT else self.code(node)
