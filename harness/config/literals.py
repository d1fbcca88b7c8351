"""Python values that arguments may need and JSON lacks: tuples, arrays, infinities and named objects."""

import math
import re
from collections.abc import Callable
from typing import Any

from harness.errors import Refused

TUPLE = "_tuple_"
FLOAT = "_float_"
OBJECT = "_object_"
ARRAY = "_array_"
TEXT = "_text_"  # for a text that could be taken for another value
DTYPE = "dtype"  # may stand beside ARRAY

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\\."""
_VALUE_START = r"(?<![^\s\[{(,:])"
_NUMPY_TYPE = rf"{_VALUE_START}(?:np|numpy)\.(?P<type>(?:float|u?int)\d+|bool_?)(?![^\s\]}}),])"
_ARRAY_START = rf"{_VALUE_START}(?P<array>(?:np\.|numpy\.)?array\()"
_ARRAY_END = r",\s*(?:dtype\s*=\s*)?(?P<quote>['\"]?)(?:np\.|numpy\.)?(?P<dtype>[a-z]\w*)(?P=quote)\s*\)"
_BRACKETS = r"[\w}]?\(|(?:,\s*)?\)"
_PIECES = re.compile(rf"{_QUOTED}|{_ARRAY_START}|{_NUMPY_TYPE}|{_BRACKETS}")
_PIECES_IN_AN_ARRAY = re.compile(rf"{_ARRAY_END}|{_PIECES.pattern}")


def encoded(value: Any) -> Any:
    """Returns the value in the form that a config stores."""
    if isinstance(value, float) and not math.isfinite(value):
        return {FLOAT: str(value)}
    if isinstance(value, dict):
        return {name: encoded(each) for name, each in value.items()}
    return list(map(encoded, value)) if isinstance(value, list) else value


def decoded(value: Any, find: Callable[[str], Any]) -> Any:
    """Returns the Python value that a stored one stands for. `find` looks up a `module:name`."""
    if isinstance(value, list):
        return [decoded(each, find) for each in value]
    if not isinstance(value, dict):
        return value
    inner = {name: decoded(each, find) for name, each in value.items()}
    if not is_one_value(inner):
        return inner
    if ARRAY in inner:
        return _array(inner[ARRAY], inner.get(DTYPE))
    makers: dict[str, Callable[[Any], Any]] = {TUPLE: tuple, FLOAT: float, OBJECT: find, TEXT: str}
    ((name, content),) = inner.items()
    return makers[name](content)


def is_one_value(mapping: dict[str, Any]) -> bool:
    """Says whether a mapping stands for one Python value, and not for a dict."""
    return set(mapping) in ({TUPLE}, {FLOAT}, {OBJECT}, {TEXT}, {ARRAY}, {ARRAY, DTYPE})


def in_hydras_grammar(typed: str) -> str:
    """Rewrites the tuples, arrays and NumPy types in a typed value. Other calls are Hydra's own."""
    written = ""
    closers: list[str] = []
    place = 0
    while True:
        is_in_array = closers[-1:] == ["}"]
        piece = (_PIECES_IN_AN_ARRAY if is_in_array else _PIECES).search(typed, place)
        if not piece:
            return written + typed[place:]
        written += typed[place : piece.start()] + _rewritten(piece, closers)
        place = piece.end()


def with_lists_for_tuples(typed: str) -> str:
    """Rewrites `(64, 64)` as `[64, 64]`, for a setting in which the two mean the same."""
    if not typed.startswith(("(", "[", "{")):
        return typed
    closers: list[str] = []

    def replace(piece: re.Match[str]) -> str:
        text = piece[0]
        if text[0] in "'\"\\":
            return text
        if text == "(":
            closers.append("]")
            return "["
        if text.endswith("("):
            closers.append(")")
            return text
        return closers.pop() if closers else text

    return re.sub(f"{_QUOTED}|{_BRACKETS}", replace, typed)


def _rewritten(piece: re.Match[str], closers: list[str]) -> str:
    """Returns a piece in Hydra's grammar. `closers` has what ends each round bracket that is open."""
    text = piece[0]
    named = piece.groupdict()
    if text[0] in "'\"\\":
        return text
    if named["type"]:
        return f"{{{OBJECT}:'numpy:{named['type']}'}}"
    if named["array"]:
        closers.append("}")
        return f"{{{ARRAY}:"
    if named.get("dtype"):
        return f",{DTYPE}:'{named['dtype']}'{closers.pop()}"
    if text == "(":
        closers.append("]}")
        return f"{{{TUPLE}:["
    if text.endswith("("):
        closers.append(")")
        return text
    return closers.pop() if closers else text


def _array(items: Any, dtype: Any) -> Any:
    import numpy as np  # A command that only reads a config is spared the import.

    try:
        return np.array(items, dtype.removeprefix("np.") if isinstance(dtype, str) else dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise Refused(
            f"{items!s:.80} cannot be made an array: {error!s:.200}. Give rows of one length, and a dtype "
            "that holds them, such as float32."
        ) from error
