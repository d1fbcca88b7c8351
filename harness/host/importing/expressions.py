"""Reads Python expressions as data. Whatever is more than literals and plain arithmetic becomes `Code`."""

import ast
import operator
import warnings
from collections.abc import Callable
from typing import Any

from harness.errors import Refused
from harness.host.importing.values import Code, require_small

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


class Expressions:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {}

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str()):
                return node.value
            case ast.List():
                return [self.value(each) for each in node.elts]
            case ast.Tuple():
                return tuple(self.value(each) for each in node.elts)
            case ast.Dict():
                names = [key and self.key(key) for key in node.keys]
                return self._mapping(names, node.values)
            case ast.Name() if node.id in self.names:
                return self.names[node.id]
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
        return self.code(node)

    def code(self, node: ast.expr) -> Code:
        return Code(ast.unparse(node))

    def key(self, node: ast.expr) -> Any:
        """Returns the key of a dict that the expression stands for."""
        value = self.value(node)
        return value if isinstance(value, str | int) else ast.unparse(node)

    def attribute(self, node: ast.Attribute) -> Any:
        return self.code(node)

    def call(self, node: ast.Call) -> Any:
        name = last_name(node.func)
        arguments = [self.value(each) for each in node.args]
        if name == "dict" and all(isinstance(each, dict) for each in arguments):
            return (arguments[0] if arguments else {}) | self.keywords(node)
        if name in ("int", "float") and len(arguments) == 1:
            try:
                return int(arguments[0]) if name == "int" else float(arguments[0])
            except (OverflowError, TypeError, ValueError):
                pass
        return self.code(node)

    def keywords(self, node: ast.Call) -> dict[str, Any]:
        return self._mapping([each.arg for each in node.keywords], [each.value for each in node.keywords])

    def _mapping(self, names: list[Any], nodes: list[ast.expr]) -> dict[str, Any]:
        """Returns a dict of the pairs. A name of None stands for `**`."""
        found = {}
        for name, node in zip(names, nodes, strict=True):
            value = self.value(node)
            if name is not None:
                found[name] = value
            elif isinstance(value, dict):
                found |= value
            else:
                found[f"** at line {node.lineno}"] = self.code(node)
        return found

    def _item(self, node: ast.Subscript) -> Any:
        owner = self.value(node.value)
        key = self.key(node.slice)
        return owner[key] if isinstance(owner, dict) and key in owner else self.code(node)

    def _arithmetic(self, node: ast.BinOp) -> Any:
        left = self.value(node.left)
        right = self.value(node.right)
        if isinstance(node.op, ast.BitOr) and isinstance(left, dict) and isinstance(right, dict):
            return left | right
        if isinstance(node.op, ast.Mult) and isinstance(left, list) and type(right) is int:
            return left * right if 0 <= len(left) * right <= LONGEST_REPEAT and left else self.code(node)
        is_small = all(is_number(each) and abs(each) <= LARGEST_NUMBER for each in (left, right))
        if not is_small or type(node.op) not in ARITHMETIC:
            return self.code(node)
        if isinstance(node.op, ast.Pow) and abs(right) > LARGEST_POWER:
            return self.code(node)
        try:
            result = ARITHMETIC[type(node.op)](left, right)
        except ArithmeticError:
            return self.code(node)
        return result if is_number(result) else self.code(node)

    def _first_true(self, node: ast.BoolOp) -> Any:
        for each in node.values:
            value = self.value(each)
            if isinstance(value, Code):
                return self.code(node)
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
