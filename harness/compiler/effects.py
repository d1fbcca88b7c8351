"""Finds what a trace has changed in Python's state, and undoes it."""

import copy
import random
from dataclasses import dataclass
from operator import is_
from types import MappingProxyType
from typing import Any

import numpy as np

from harness.compiler import places
from harness.compiler.places import MISSING, Search

OUTSIDE = "Return the value, and change that outside the compiled function."


@dataclass(frozen=True)
class Target:
    """Where a value is stored, in terms that hold for any search with the same description."""

    path: str
    number: int  # of a place, or with a key of a dict among the containers
    key: Any = MISSING
    is_keyed_by_object: bool = False  # The key is then an object's number.

    def set(self, search: Search, value: Any) -> None:
        if self.key is MISSING:
            search.places[self.number].set(value)
            return
        _, container = search.containers[self.number]
        container[search.objects[self.key][1] if self.is_keyed_by_object else self.key] = value


class Flag(Target):
    """Whether a tensor needs a gradient. `number` is the tensor's."""

    def set(self, search: Search, value: Any) -> None:
        search.tensors[self.number].value.requires_grad_(value)


class Snapshot:
    """A shallow copy of all that a search has found."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._attributes = {
            number: place.get() for number, place in enumerate(search.places) if place.is_attribute
        }
        self._flags = [place.value.requires_grad for place in search.tensors]
        self._copies = [_copy(container) for _, container in search.containers]
        self._contents = [
            (path, value, places.contents(value))
            for path, value in search.objects
            if isinstance(value, places.CONTENTS)
        ]
        self._generators = [
            (value, copy.deepcopy(value))
            for _, value in search.objects
            if isinstance(value, places.GENERATORS) and not isinstance(value, random.SystemRandom)
        ]

    def changes(self) -> tuple[list[tuple[Target, Any]], list[str]]:
        """Returns each assignment since then with its value, and the paths of all other changes."""
        search = self._search
        assigned: list[tuple[Target, Any]] = []
        others = [path for path, value, then in self._contents if places.contents(value) != then]
        for number, before in self._attributes.items():
            place = search.places[number]
            if place.get() is not before:
                assigned.append((Target(place.path, number), place.get()))
        for number, place in enumerate(search.tensors):
            if place.value.requires_grad != self._flags[number]:
                assigned.append((Flag(place.path, number), place.value.requires_grad))
        for number, (path, container) in enumerate(search.containers):
            before = self._copies[number]
            if _is_same(container, before):
                continue
            now = _copy(container)
            has_lost = before.keys() - now.keys()
            if has_lost or (not isinstance(container, dict) and len(now) != len(before)):
                others.append(path)
                continue
            for key, value in now.items():
                if value is before.get(key, MISSING) or (isinstance(key, str) and key.startswith("__")):
                    continue
                if isinstance(key, places.CONSTANTS):
                    assigned.append((Target(f"{path}.{key!s}", number, key), value))
                elif id(key) in search.numbers:
                    assigned.append((Target(path, number, search.numbers[id(key)], True), value))
                else:
                    others.append(path)
        return assigned, others

    def restore(self) -> None:
        for generator, twin in self._generators:
            _take_state(generator, twin)
        for _, value, then in self._contents:
            if places.contents(value) != then:
                _take_contents(value, then)
        for place, flag in zip(self._search.tensors, self._flags, strict=True):
            if place.value.requires_grad != flag:
                place.value.requires_grad_(flag)
        for number, before in self._attributes.items():
            place = self._search.places[number]
            if place.get() is before:
                continue
            if before is MISSING:
                delattr(place.owner, place.key)
            else:
                place.set(before)
        for (_, container), before in zip(self._search.containers, self._copies, strict=True):
            if _is_same(container, before) or isinstance(container, MappingProxyType):
                continue
            if isinstance(container, dict):
                for key in container.keys() - before.keys():
                    del container[key]
                container.update(before)
            else:
                container.clear()
                container.extend(before.values())


def _take_state(generator: Any, twin: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = twin.bit_generator.state
    elif isinstance(generator, random.Random):
        generator.setstate(twin.getstate())
    else:
        generator.set_state(twin.get_state(False))


def _take_contents(value: Any, contents: Any) -> None:
    """Puts back what `places.contents` gave."""
    if isinstance(value, np.ndarray):
        shape, dtype, content = contents
        if not dtype.hasobject:
            value[...] = np.frombuffer(content, dtype).reshape(shape)
    elif isinstance(value, set):
        value.clear()
        value.update(contents)
    else:
        value[:] = contents if isinstance(value, bytearray) else type(value)(value.typecode, contents)


def _copy(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict | MappingProxyType) else enumerate(container))


def _is_same(container: Any, before: dict[Any, Any]) -> bool:
    now = _copy(container)
    return len(now) == len(before) and all(map(is_, now.values(), before.values()))
