"""Makes values again from what `encoding` gave. It calls no code of the env's classes but `__new__`."""

import random
import sys
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from harness.envs.lasting.encoding import VALUES, Node, slots_of
from harness.envs.lasting.origins import find_named
from harness.storage import renames


class Decoder:
    """Decodes the attributes of one env.

    `originals` are the objects that the env had after its first reset, by label. They are filled in place, so
    that whatever else refers to them sees the change.
    """

    def __init__(self, layers: Sequence[Any], originals: Mapping[str, Any]) -> None:
        self._layers = layers
        self._objects: dict[Any, Any] = dict(originals)

    def decode(self, node: Node) -> Any:
        match node:
            case ["same", label]:
                return self._objects[label]
            case ["layer", place]:
                return self._layers[place]
            case ["named", name]:
                return _found(name)
            case ["method", owner, name]:
                return getattr(self.decode(owner), name)
            case ["member", kind, value]:
                return _found(kind, Enum)(self.decode(value))
            case ["number", dtype, content]:
                return np.frombuffer(content, dtype)[0]
            case ["bytes", content]:
                return content
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["value", kind, arguments]:
                return VALUES[kind](*map(self.decode, arguments))
            case ["frozen", kind, items]:
                found = _found(kind)
                base: Any = tuple if issubclass(found, tuple) else frozenset
                return base.__new__(found, map(self.decode, items))
            case ["array", label, dtype, shape, content]:
                return self._array(label, np.frombuffer(content, dtype).reshape(shape))
            case ["tensor", label, device, array]:
                return self._tensor(label, device, self.decode(array))
            case ["generator", label, kind, state]:
                return self._generator(label, kind, _state(state))
            case ["container", label, kind, items, values, setting, fields]:
                container = self._container(label, kind, setting)
                self._fill(container, items, values)
                return self._with_fields(container, *fields)
            case ["object", label, kind, fields]:
                if label not in self._objects:
                    self._objects[label] = _new_object(_found(kind))
                return self._with_fields(self._objects[label], *fields)
        return node

    def _array(self, label: Any, content: np.ndarray) -> np.ndarray:
        array = self._objects.get(label)
        if label is None or array is None or array.shape != content.shape:
            array = content.copy()
        elif array.flags.writeable:
            array[...] = content
        self._objects[label] = array
        return array

    def _tensor(self, label: Any, device: str, content: np.ndarray) -> Any:
        tensor = sys.modules["torch"].from_numpy(content).to(device)
        if label in self._objects:
            self._objects[label].detach().copy_(tensor)
        return self._objects.setdefault(label, tensor)

    def _generator(self, label: Any, kind: str, state: Any) -> Any:
        if label not in self._objects:
            self._objects[label] = _new_generator(kind, state)
        generator = self._objects[label]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(sys.modules["torch"].from_numpy(state))
        return generator

    def _container(self, label: Any, kind: str, setting: Node) -> Any:
        if label not in self._objects:
            found = _found(kind, list | dict | set | deque | bytearray)
            container = found.__new__(found)
            self._objects[label] = container
            if isinstance(container, deque):
                deque.__init__(container, (), setting)
            if isinstance(container, defaultdict):
                container.default_factory = self.decode(setting)
        return self._objects[label]

    def _fill(self, container: Any, items: list[Node], values: list[Node] | None) -> None:
        decoded = list(map(self.decode, items))
        decoded_values = list(map(self.decode, values or ()))
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(decoded, decoded_values, strict=True):
                container[key] = value
        elif isinstance(container, set):
            container.update(decoded)
        else:
            container.extend(decoded)

    def _with_fields(self, owner: Any, names: list[str], values: list[Node]) -> Any:
        fields = dict(zip(names, map(self.decode, values), strict=True))
        for name in slots_of(owner):
            if name in fields:
                object.__setattr__(owner, name, fields.pop(name))
            elif hasattr(owner, name):
                object.__delattr__(owner, name)
        if hasattr(owner, "__dict__"):
            vars(owner).clear()
            vars(owner).update(fields)
        return owner


def _state(node: Node) -> Any:
    """Decodes a generator's state. It has no object twice, so its labels mean nothing."""
    match node:
        case ["container", _, _, keys, values, _, _]:
            return dict(zip(keys, map(_state, values), strict=True))
        case ["array", _, dtype, shape, content]:
            return np.frombuffer(content, dtype).reshape(shape).copy()
        case ["frozen", _, items]:
            return tuple(map(_state, items))
    return Decoder((), {}).decode(node)


def _new_object(kind: type) -> Any:
    return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)


def _new_generator(kind: str, state: Any) -> Any:
    if isinstance(state, dict):
        bits = _found(f"numpy.random:{state['bit_generator']}", np.random.BitGenerator)()
        return _found(kind, np.random.Generator | np.random.RandomState)(bits)
    return random.Random() if isinstance(state, tuple) else sys.modules["torch"].Generator()


def _found(name: str, base: Any = None) -> Any:
    """Returns the class or function that a record names, also if its module has moved since.

    A class that is to be called must be a subclass of `base`, so that a record can run no other code.
    """
    found = find_named(renames.today(name))
    if found is None or (base and not issubclass(found, base)):
        raise LookupError(f"{name} is not there")
    return found
