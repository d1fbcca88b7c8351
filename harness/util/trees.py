"""Nested state as JSON plus a list of arrays: what checkpoints and the wire hold in place of pickles."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.errors import Corrupt
from harness.util import secret_values

MAX_DEPTH = 96
DTYPES = {
    np.dtype(name).str: np.dtype(name)
    for name in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()  # noqa: SIM905
}

State = dict[str, Any]


def split(tree: Any) -> tuple[Any, list[np.ndarray]]:
    """Returns a tree's skeleton for JSON, and its arrays.

    Raises TypeError for a tree that `join` could not give back as it is.
    """
    arrays: list[np.ndarray] = []

    def take(tag: str, array: np.ndarray) -> dict[str, int]:
        if array.dtype.str not in DTYPES:
            raise TypeError(f"an array of {array.dtype} cannot be stored")
        arrays.append(np.asarray(array, order="C"))
        return {tag: len(arrays) - 1}

    def visit(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise TypeError(f"more than {MAX_DEPTH} levels of nesting cannot be stored")
        if isinstance(node, np.ndarray):
            return take("$array", node)
        if isinstance(node, np.generic) and not isinstance(node, str):
            return take("$scalar", np.asarray(node))
        if isinstance(node, str):
            return secret_values.sealed(node)
        if node is None or isinstance(node, int | float):
            return node
        if isinstance(node, bytes):
            return take("$bytes", np.frombuffer(node, np.uint8))
        if isinstance(node, list | tuple):
            items = [visit(item, depth + 1) for item in node]
            return items if isinstance(node, list) else {"$tuple": items}
        if not isinstance(node, dict):
            raise TypeError(f"a {type(node).__name__} cannot be stored")
        if all(isinstance(key, str) and not key.startswith("$") for key in node):
            return {key: visit(value, depth + 1) for key, value in node.items()}
        return {"$items": [[visit(key, depth + 1), visit(value, depth + 1)] for key, value in node.items()]}

    return visit(tree, 0), arrays


def join(skeleton: Any, arrays: list[np.ndarray]) -> Any:
    """Undoes `split`. Each array may be named once, so the tree is never larger than its parts."""
    unused = dict(enumerate(arrays))

    def visit(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"more than {MAX_DEPTH} levels of nesting")
        if isinstance(node, list):
            return [visit(item, depth + 1) for item in node]
        if isinstance(node, str):
            return secret_values.unsealed(node)
        if not isinstance(node, dict):
            return node
        if "$array" in node:
            return unused.pop(node["$array"])
        if "$scalar" in node:
            return unused.pop(node["$scalar"])[()]
        if "$bytes" in node:
            return unused.pop(node["$bytes"]).tobytes()
        if "$tuple" in node:
            return tuple(visit(item, depth + 1) for item in node["$tuple"])
        if "$items" in node:
            return {visit(key, depth + 1): visit(value, depth + 1) for key, value in node["$items"]}
        return {key: visit(value, depth + 1) for key, value in node.items()}

    try:
        return visit(skeleton, 0)
    except (KeyError, TypeError, ValueError) as error:
        raise Corrupt(f"malformed state ({error!r})") from error


def copy(tree: Any) -> Any:
    """Returns the tree as it would come back from a checkpoint."""
    skeleton, arrays = split(tree)
    return join(skeleton, [array.copy() for array in arrays])


def non_finite(tree: Any, path: str = "") -> Iterator[str]:
    """Yields the dotted names of the arrays that hold a NaN or an infinity."""
    if isinstance(tree, dict | list):
        children = tree.items() if isinstance(tree, dict) else enumerate(tree)
        for key, value in children:
            yield from non_finite(value, f"{path}.{key}".lstrip("."))
    elif isinstance(tree, np.ndarray) and not np.isfinite([tree.min(initial=0), tree.max(initial=0)]).all():
        yield path
