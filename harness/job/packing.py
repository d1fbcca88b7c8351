"""Packs millions of small nested values into a few arrays, for another library's replay buffer.

Values of one type share a column, whatever container each is in. A column of containers has their lengths,
and the number of the column that has all of their items. Nothing is pickled.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from harness.storage.arrays import MAX_COPIED_BYTES
from harness.util import trees
from harness.util.trees import State

MAX_DEPTH = 24
NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# Arrays whose rows are this large are stored one by one, since joining them would double their memory.
LARGE_ROW_BYTES = 4096
# A checkpoint joins the arrays of a long list, so large ones go into short lists.
ARRAYS_IN_A_LIST = 1000


@dataclass(frozen=True)
class Form:
    """How objects of some class become plain values, and come back. Both functions take and give lists."""

    kind: type
    to_plain: Callable[[list[Any]], list[Any]]
    from_plain: Callable[[list[Any]], list[Any]]


class Packer:
    """Packs and unpacks values.

    `lost` collects the names of the types that have no stored form. Each such value comes back as None.
    """

    def __init__(self, forms: Mapping[str, Form] | None = None) -> None:
        self.lost: set[str] = set()
        self._forms = forms or {}

    def pack(self, value: Any) -> list[State]:
        columns: list[State] = []
        self._add([value], columns, 0)
        return columns

    def unpack(self, columns: list[State]) -> Any:
        return self._read(len(columns) - 1, columns)[0]

    def _add(self, values: list[Any], columns: list[State], depth: int) -> int:
        """Appends a column for the values, after the columns that it refers to, and returns its number."""
        kinds = set(map(type, values))
        if kinds == {np.ndarray}:
            groups = _grouped(values, lambda array: (array.dtype, array.shape[1:], array.ndim))
        elif len(kinds) > 1:
            groups = _grouped(values, type)
        else:
            groups = None
        if groups:
            order, parts = groups
            numbers = [self._add(part, columns, depth) for part in parts]
            column = {"form": "mixed", "order": order, "parts": numbers}
        else:
            column = self._column(values, columns, depth + 1)
        columns.append(column)
        return len(columns) - 1

    def _column(self, values: list[Any], columns: list[State], depth: int) -> State:
        """Makes the column of values that all have one type."""
        if not values or values[0] is None:
            return {"form": "none", "count": len(values)}
        first = values[0]
        plain = _plain_column(values)
        if plain:
            return plain
        if depth <= MAX_DEPTH:
            for name, form in self._forms.items():
                if isinstance(first, form.kind):
                    plain_values = form.to_plain(values)
                    return {"form": "object", "name": name, "items": self._add(plain_values, columns, depth)}
            nested = self._nested_column(values, columns, depth)
            if nested:
                return nested
        self.lost.add(type(first).__name__)
        return {"form": "none", "count": len(values)}

    def _nested_column(self, values: list[Any], columns: list[State], depth: int) -> State | None:
        def add(items: Iterable[Any]) -> int:
            return self._add(list(items), columns, depth)

        first = values[0]
        if isinstance(first, np.ndarray) and first.dtype == object:
            shapes = add(array.shape for array in values)
            items = add(array.ravel().tolist() for array in values)
            return {"form": "object array", "shapes": shapes, "items": items}
        if isinstance(first, dict):
            keys = add(chain.from_iterable(values))
            items = add(chain.from_iterable(each.values() for each in values))
            return {"form": "dict", "lengths": _lengths(values), "keys": keys, "items": items}
        if isinstance(first, deque):
            limits = add(each.maxlen for each in values)
            items = add(chain.from_iterable(values))
            return {"form": "deque", "lengths": _lengths(values), "limits": limits, "items": items}
        for name, kind in SEQUENCES.items():
            if isinstance(first, kind):
                return {"form": name, "lengths": _lengths(values), "items": add(chain.from_iterable(values))}
        return None

    def _read(self, number: int, columns: list[State]) -> list[Any]:
        column = columns[number]
        form = column["form"]
        if form == "mixed":
            parts = [iter(self._read(part, columns)) for part in column["parts"]]
            return [next(parts[group]) for group in column["order"].tolist()]
        if "items" not in column:
            return _read_plain(column)
        items = self._read(column["items"], columns)
        if form == "object":
            return self._forms[column["name"]].from_plain(items)
        if form == "object array":
            shapes = self._read(column["shapes"], columns)
            pairs = zip(items, shapes, strict=True)
            return [np.fromiter(each, object, len(each)).reshape(shape) for each, shape in pairs]
        if form == "dict":
            keyed = zip(self._read(column["keys"], columns), items, strict=True)
            return list(map(dict, _pieces(keyed, column["lengths"])))
        if form == "deque":
            return list(map(deque, _pieces(items, column["lengths"]), self._read(column["limits"], columns)))
        return list(map(SEQUENCES[form], _pieces(items, column["lengths"])))


def size_bytes(columns: list[State]) -> int:
    """Returns about how much of a checkpoint the columns take."""
    return sum(array.nbytes for array in trees.split(columns)[1])


def _grouped(values: list[Any], key: Callable[[Any], Any]) -> tuple[np.ndarray, list[list[Any]]] | None:
    """Returns the number of each value's group, and the groups. Returns None if there is only one."""
    numbers = {each: number for number, each in enumerate(dict.fromkeys(map(key, values)))}
    if len(numbers) == 1:
        return None
    order = np.fromiter(map(numbers.get, map(key, values)), np.min_scalar_type(len(numbers)), len(values))
    boxed = np.fromiter(values, object, len(values))
    return order, [boxed[order == number].tolist() for number in numbers.values()]


def _plain_column(values: list[Any]) -> State | None:
    """Makes the column of numbers, text or arrays. Returns None for anything else."""
    first = values[0]
    if type(first) is int and not -(2**63) <= min(values) <= max(values) < 2**63:
        return {"form": "large ints", "values": " ".join(map(hex, values))}
    if type(first) in NUMBERS:
        return {"form": "numbers", "values": np.array(values, NUMBERS[type(first)])}
    if isinstance(first, str | bytes):
        places = {text: place for place, text in enumerate(dict.fromkeys(values))}
        encoded = [text.encode() if isinstance(text, str) else text for text in places]
        order = np.fromiter(map(places.get, values), np.min_scalar_type(len(places)), len(values))
        form = "text" if isinstance(first, str) else "bytes"
        return {"form": form, "values": b"".join(encoded), "lengths": _lengths(encoded), "order": order}
    if not isinstance(first, np.generic | np.ndarray) or first.dtype.str not in trees.DTYPES:
        return None
    if isinstance(first, np.generic):
        return {"form": "scalars", "values": np.array(values)}
    if first.ndim == 0:
        return {"form": "scalar arrays", "values": np.array(values)}
    if first.itemsize * np.prod(first.shape[1:]) < LARGE_ROW_BYTES:
        return {"form": "arrays", "values": np.concatenate(values), "lengths": _lengths(values)}
    starts = range(0, len(values), ARRAYS_IN_A_LIST)
    return {"form": "large arrays", "values": [values[start : start + ARRAYS_IN_A_LIST] for start in starts]}


def _read_plain(column: State) -> list[Any]:
    form = column["form"]
    if form == "none":
        return list(repeat(None, column["count"]))
    values = column["values"]
    if form == "large ints":
        return [int(text, 16) for text in values.split()]
    if form == "numbers":
        return values.tolist()
    if form == "scalars":
        return list(values)
    if form == "scalar arrays":
        return list(map(np.array, values))
    if form == "large arrays":
        # The largest are views of the checkpoint's file, whose disk space they would hold after its deletion.
        return [each.copy() if each.nbytes > MAX_COPIED_BYTES else each for each in chain(*values)]
    ends = np.cumsum(column["lengths"], dtype=np.int64).tolist()
    pieces = [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    if form == "arrays":
        return [piece.copy() for piece in pieces]
    texts = [piece.decode() for piece in pieces] if form == "text" else pieces
    return [texts[place] for place in column["order"].tolist()]


def _lengths(values: Sequence[Any]) -> np.ndarray:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return lengths.astype(np.min_scalar_type(lengths.max()))


def _pieces(items: Iterable[Any], lengths: np.ndarray) -> Iterator[Iterator[Any]]:
    """Yields consecutive parts of the items. Each must be used up before the next is asked for."""
    rest = iter(items)
    return (islice(rest, length) for length in lengths.tolist())
