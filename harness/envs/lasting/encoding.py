"""Turns the value of an env's attribute into nested lists, which can be compared, stored and decoded.

A number, a text or None stands for itself. Any other value is a list that begins with its kind. An object
that can change has a label, so that two references to it are still one object after decoding. The label is
a text if the env had that very object after its first reset, and a number if it was made later.
"""

import datetime
import decimal
import fractions
import functools
import inspect
import itertools
import operator
import pathlib
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np
from xxhash import xxh3_64

from harness.envs.lasting.origins import find_named, is_installed, name_of, package_of
from harness.util.units import MIB

# The limits of one attribute that is carried.
MAX_ENTRIES = 4096
MAX_BYTES = MIB
# The limits of one that is only compared.
MAX_WATCHED_ENTRIES = 500_000
MAX_DEPTH = 40

SCALARS = frozenset({type(None), bool, int, float, str})
# These cannot change, and are made again from the arguments that their __reduce__ gives.
VALUES = {
    kind.__name__: kind
    for kind in (
        datetime.date,
        datetime.datetime,
        datetime.time,
        datetime.timedelta,
        datetime.timezone,
        decimal.Decimal,
        fractions.Fraction,
        pathlib.PosixPath,
        pathlib.WindowsPath,
        range,
        slice,
    )
}
PLAIN_STANDARD_MODULES = ("argparse", "collections", "types")

Node = Any


class TooLarge(Exception):
    """The value passes a limit, so it is not carried."""


class Encoder:
    """Encodes one attribute. `label` names an object that can change."""

    def __init__(
        self, layers: Sequence[Any], label: Callable[[Any], str | int], *, only_compares: bool
    ) -> None:
        self._layers = layers
        self._label = label
        self._only_compares = only_compares
        self._seen: dict[int, str | int] = {}
        self.entries = 0
        self.array_bytes = 0
        self.has_opaque = False  # a part that cannot be made again, such as a socket or an object of C
        self.generators: list[Node] = []
        # All that can change, for a quick comparison. It is None if there is more than these.
        self.mutables: list[Any] | None = []

    def encode(self, value: Any, depth: int = 0) -> Node:
        if type(value) in SCALARS:
            if type(value) is str:
                self._count_bytes(len(value))
            return value
        if id(value) in self._seen:
            return ["same", self._seen[id(value)]]
        if depth > MAX_DEPTH or self.entries > MAX_WATCHED_ENTRIES:
            if not self._only_compares:
                raise TooLarge
            return ["beyond the limit"]
        if isinstance(value, np.ndarray):
            return self._array(value, depth + 1)
        if isinstance(value, list | dict | set | deque | bytearray):
            return self._container(value, depth + 1)
        return self._constant(value, depth + 1) or self._other(value, depth + 1)

    def _each(self, values: Any, depth: int) -> list[Node]:
        self.entries += len(values)
        if self.entries > MAX_ENTRIES and not self._only_compares:
            raise TooLarge
        if {type(None), bool, int, float}.issuperset(map(type, values)):
            return list(values)
        return [self.encode(each, depth) for each in values]

    def _constant(self, value: Any, depth: int) -> Node:
        """Encodes what cannot change in place. It returns None for any other value."""
        kind = type(value)
        if isinstance(value, np.generic) and not value.dtype.names:
            return ["number", value.dtype.str, value.tobytes()]
        if isinstance(value, Enum):
            return ["member", self._class(kind), self.encode(value.value, depth)]
        if isinstance(value, tuple | frozenset):
            return ["frozen", self._class(kind), self._each(value, depth)]
        if kind is bytes:
            return ["bytes", self._content(np.frombuffer(value, np.uint8))]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if VALUES.get(kind.__name__) is kind:
            return ["value", kind.__name__, self._each(value.__reduce__()[1], depth)]
        if kind is types.MethodType:
            return ["method", self.encode(value.__self__, depth), value.__name__]
        if isinstance(value, type | types.FunctionType | np.ufunc) and find_named(name_of(value)) is value:
            return ["named", name_of(value)]
        for place, layer in enumerate(self._layers):
            if value is layer:
                return ["layer", place]
        return None

    def _array(self, array: np.ndarray, depth: int) -> Node:
        label = self._note(array)
        if array.dtype.hasobject:
            self.mutables = None
            return self._opaque(array, array.ravel().tolist(), depth)
        if array.dtype.names:
            self.has_opaque = True
        if isinstance(array, np.memmap) and not array.flags.writeable:  # It is a file, of any size.
            return self._opaque(array, [], depth)
        self._watch(array)
        return ["array", label, array.dtype.str, list(array.shape), self._content(array)]

    def _container(self, value: Any, depth: int) -> Node:
        label = self._note(value)
        self._watch(value)
        items = self._each(value, depth)
        values = self._each(value.values(), depth) if isinstance(value, dict) else None
        setting = value.maxlen if isinstance(value, deque) else None
        if isinstance(value, defaultdict) and not isinstance(label, str):
            setting = self.encode(value.default_factory, depth)
        kind = self._class(type(value), label)
        return ["container", label, kind, items, values, setting, self._fields(value, depth)]

    def _other(self, value: Any, depth: int) -> Node:
        torch = sys.modules.get("torch")
        label = self._note(value)
        if torch and isinstance(value, torch.Tensor):
            return self._tensor(value, label, depth)
        state = _generator_state(value)
        if state is not None:
            self.mutables = None
            node = ["generator", label, name_of(type(value)), self._plain(state)]
            self.generators.append(node[2:])
            return node
        if not _is_plain_object(value):
            return self._opaque(value, _visible_parts(value), depth)
        had_opaque = self.has_opaque
        self.has_opaque = hasattr(value, "__del__")
        node = ["object", label, self._class(type(value), label), self._fields(value, depth)]
        if self.has_opaque and self._is_another_librarys(value):  # It is that library's handle on something.
            node = ["opaque", type(value).__name__, []]
        self.has_opaque |= had_opaque
        return node

    def _tensor(self, tensor: Any, label: str | int, depth: int) -> Node:
        self.mutables = None
        try:
            array = tensor.numpy(force=True)
        except (RuntimeError, TypeError):  # NumPy has no such dtype or layout.
            return self._opaque(tensor, [repr(tensor)], depth)
        if tensor.requires_grad and not isinstance(label, str):
            self.has_opaque = True
        content = ["array", None, array.dtype.str, list(array.shape), self._content(array)]
        return ["tensor", label, str(tensor.device), content]

    def _fields(self, value: Any, depth: int) -> list[Node]:
        """Returns the names of an object's attributes, and their values."""
        fields = getattr(value, "__dict__", None)
        if fields is not None:
            self._watch(fields)
        slots = slots_of(value)
        if slots:
            self.mutables = None
            fields = (fields or {}) | {name: getattr(value, name) for name in slots if hasattr(value, name)}
        if not fields:
            return [[], []]
        return [list(fields), self._each(fields.values(), depth)]

    def _opaque(self, value: Any, parts: Iterable[Any], depth: int) -> Node:
        self.has_opaque = True
        return ["opaque", type(value).__name__, self._each(list(parts), depth)]

    def _plain(self, state: Any) -> Node:
        """Encodes a generator's state, whose containers are new at each call and so need no labels."""
        encoder = Encoder((), lambda _: 0, only_compares=False)
        return encoder.encode(state)

    def _class(self, kind: type, label: str | int = 0) -> str:
        """Returns a class's name, and notes if it would have to be found and cannot be.

        An object that a new env has too is filled in place, and needs no class.
        """
        name = name_of(kind)
        if not isinstance(label, str) and find_named(name) is not kind:
            self.has_opaque = True
        return name

    def _content(self, array: np.ndarray) -> bytes | int:
        self._count_bytes(array.nbytes)
        return digest_of(array) if self._only_compares else array.tobytes()

    def _count_bytes(self, size: int) -> None:
        self.array_bytes += size
        if self.array_bytes > MAX_BYTES and not self._only_compares:
            raise TooLarge

    def _note(self, value: Any) -> str | int:
        label = self._label(value)
        self._seen[id(value)] = label
        return label

    def _watch(self, mutable: Any) -> None:
        if self.mutables is not None:
            self.mutables.append(mutable)

    def _is_another_librarys(self, value: Any) -> bool:
        own = {package_of(kind) for layer in self._layers for kind in type(layer).__mro__}
        own.update(PLAIN_STANDARD_MODULES)
        return package_of(type(value)) not in own and is_installed(type(value).__module__)


def digest_of(array: np.ndarray) -> int:
    """Returns an array's hash. It reads the array in pieces, so that a large one is never copied."""
    digest = xxh3_64()
    flags: Any = ["external_loop", "buffered", "zerosize_ok", "grow_inner"]
    operand_flags: Any = [["readonly", "contig"]]
    for piece in np.nditer(array, flags, operand_flags, buffersize=2**16):
        digest.update(np.asarray(piece).view(np.uint8))  # type: ignore[arg-type]
    return digest.intdigest()


def slots_of(value: object) -> list[str]:
    kind: type = type(value)
    return _slot_names(kind)


@functools.cache
def _slot_names(kind: type) -> list[str]:
    members = (member for each in kind.__mro__ if "__slots__" in vars(each) for member in vars(each).values())
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _generator_state(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if type(value) is random.Random:
        return value.getstate()
    if torch and isinstance(value, torch.Generator):
        return value.get_state().numpy()
    return None


def _is_plain_object(value: Any) -> bool:
    """Says whether an object is no more than its attributes."""
    kind: Any = type(value)
    if package_of(kind) in sys.stdlib_module_names and package_of(kind) not in PLAIN_STANDARD_MODULES:
        return False
    return kind.__new__ is object.__new__ or kind is types.SimpleNamespace


def _visible_parts(value: Any) -> list[Any]:
    """Returns what shows whether an object that cannot be carried has changed."""
    if isinstance(value, types.FunctionType):
        return list(inspect.getclosurevars(value).nonlocals.values())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.GeneratorType):
        return list(inspect.getgeneratorlocals(value).values())
    if isinstance(value, itertools.cycle):  # It does not say where it stands, so it may always have moved.
        return [next(_MOMENTS)]
    if isinstance(value, (itertools.count, int, float, str, *VALUES.values())):
        return [repr(value)]
    if isinstance(value, Iterator):
        return [operator.length_hint(value)]
    if package_of(type(value)) in sys.stdlib_module_names or is_installed(type(value).__module__):
        return []
    return list(getattr(value, "__dict__", {}).values())


_MOMENTS = itertools.count()
