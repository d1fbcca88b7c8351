"""Says when a function keeps needing new programs, at the same call however often its process is restarted.

A count of traces would not do, since each restart begins it anew. So this counts the different values of each
thing that a program depends on, and its owner keeps those in a checkpoint.
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harness.compiler import places
from harness.compiler.formulas import ContainerMaker
from harness.compiler.places import Search

if TYPE_CHECKING:
    from harness.compiler.programs import Blueprint

MOST_VALUES = 12


class History:
    def __init__(self) -> None:
        self.objection: str | None = None  # why the function is better off in torch
        self.changed: set[str] = set()  # the paths of the numbers that have had more than one
        self._values: dict[int, set[int]] = defaultdict(set)  # by checksums, which keep a checkpoint small

    def note_numbers(self, search: Search) -> None:
        """Finds the numbers that have changed. A program must follow them, and so tell what it expects."""
        for place in search.places:
            if places.number_kind(place.value):
                values = self._values[_checksum(f"the number {place.path}")]
                if len(values) < 2:
                    values.add(_checksum(place.value))
                if len(values) == 2:
                    self.changed.add(place.path)

    def note_program(self, signature: Hashable, search: Search, blueprint: "Blueprint") -> None:
        """Takes in a program that is new to this process, with the state for which it holds."""
        self._count("the arguments' shapes", signature)
        for path, value in _pinned(search):
            self._count(path, value)
        for target, maker in blueprint.assignments:
            if isinstance(maker, ContainerMaker):  # The search of the state would take longer than torch.
                self.objection = f"it replaces {target.path} with a new {maker.kind.__name__} at each call"
        expected = defaultdict(list)
        for paths, _, value in blueprint.guards:
            for path in paths.split(" or "):
                may_change = path in self.changed or path == places.ARGUMENT
                if may_change and not isinstance(value, bool | np.bool_ | type):
                    expected[path].append(value)
        for path, values in expected.items():
            self._count(path, values)

    def save(self) -> np.ndarray:
        pairs = sorted((path, value) for path, values in self._values.items() for value in values)
        return np.array(pairs, np.uint32).reshape(-1, 2)

    def load(self, pairs: np.ndarray) -> None:
        self._values.clear()
        for path, value in pairs.tolist():
            self._values[path].add(value)

    def _count(self, path: str, value: Any) -> None:
        values = self._values[_checksum(path)]
        values.add(_checksum(value))
        if len(values) > MOST_VALUES:
            self.objection = f"it needs a program for each of over {MOST_VALUES} values of {path}"


def _pinned(search: Search) -> Iterator[tuple[str, Any]]:
    """Yields what can have any number of values, each with a program of its own."""
    for place in search.places:
        value = place.value
        if issubclass(type(value), torch.Tensor) and places.has_memory(value):
            yield place.path, (value.shape, value.storage_offset())
        elif type(value) in (str, bytes, range) or (places.number_kind(value) and not place.can_be_set):
            yield place.path, value
    for path, value in search.objects:
        if issubclass(type(value), set):
            yield path, len(value)
        elif issubclass(type(value), places.CONTENTS):
            yield path, places.contents(value)
    for path, fact in search.facts:
        if type(fact) is int:  # It is a length.
            yield path, fact


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
