"""Finds all the Python state that a function may read: attributes, items, closures and globals.

A program is used only while that state is as it was for the trace. An attribute counts if any code that a
trace has run has its name, so the search finds too much and not too little. Before a trace, nobody knows
which code will run. A wide search then goes by all the code that the function reaches.
"""

import array
import enum
import functools
import inspect
import io
import operator
import random
import re
import sys
import threading
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution
from torch.optim.optimizer import _global_optimizer_pre_hooks

from harness.compiler import sources
from harness.compiler.sources import Code, NotCompiled

MOST_PLACES = 50_000
ARGUMENT = "a number among its arguments"  # in the place of a path
NUMBERS = (int, float, np.float64, np.float32, np.int64, np.int32)
CONSTANTS = (type(None), bool, str, bytes, range, np.generic, enum.Enum, torch.dtype, torch.device, *NUMBERS)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
CONTENTS = (np.ndarray, set, bytearray, array.array)  # These change in place, and are compared whole.
MODULE_STATE = ("training", "_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
UNREAD_BY_MODULES = frozenset(vars(torch.nn.Module())).difference(MODULE_STATE)
OPTIMIZER_STATE = ("param_groups", "state", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
# Python calls the other special methods without their names standing in the code.
UNCALLED = frozenset({"__init__", "__new__", "__repr__", "__str__", "__del__", "__init_subclass__"})
ALWAYS_READ = ("__wrapped__", "__pydantic_extra__", "__pydantic_private__")
# The objects of these modules of Python's own keep their state where no search finds it.
WITH_HIDDEN_STATE = frozenset(
    {"configparser", "contextvars", "ctypes", "mmap", "multiprocessing", "queue", "thread", "threading"}
)
# A search finds all that the objects of these packages hold, as far as it can change a tensor.
SEARCHED_WHOLE = frozenset(
    {"abc", "argparse", "builtins", "collections", "logging", "pydantic", "torch", "types", "typing"}
)
FIELD = type(inspect.Attribute.name)  # of any named tuple
LOCKS = (type(threading.Lock()), type(threading.RLock()))
# The globals of these packages lead to half of Python, so only code of theirs that has run is followed there.
FAR_REACHING = re.compile(r"(ray|gymnasium|harness)\.(?!agents\.)")
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "unset"})()


@dataclass(eq=False)
class Place:
    """An item of a dict or a list, or with `is_attribute` an attribute, and the value that it had."""

    path: str
    owner: Any
    key: Any
    is_attribute: bool
    value: Any = MISSING

    @property
    def can_be_set(self) -> bool:
        return self.is_attribute or isinstance(self.owner, dict | list | deque)

    def get(self) -> Any:
        if not self.is_attribute:
            return self.owner[self.key]
        try:
            return getattr(self.owner, self.key)
        except (AttributeError, ValueError):  # The second is for a closure's variable.
            return MISSING

    def set(self, value: Any) -> None:
        if self.is_attribute:
            setattr(self.owner, self.key, value)
        else:
            self.owner[self.key] = value


def number_kind(value: Any) -> Any:
    """Returns the type of a number, the types in a tuple of numbers, or None for anything else."""
    if type(value) is tuple and value and all(type(each) in NUMBERS for each in value):
        return tuple(map(type, value))
    return type(value) if type(value) in NUMBERS else None


def describe_constant(value: Any) -> Any:
    """Returns what is equal for equal constants, even for a NaN."""
    return type(value), repr(value)


def layout(tensor: torch.Tensor) -> Hashable:
    """Returns all that a trace depends on in a tensor, but for the memory that it shares."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return type(tensor), tensor.layout
    flags = tensor.requires_grad, tensor.is_leaf
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device, flags


def sharing(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Returns for each tensor the number of the first with its storage, and of the first that it is."""
    first: dict[int, int] = {}
    found = []
    for number, tensor in enumerate(tensors):
        if has_memory(tensor):
            found.append(first.setdefault(tensor.untyped_storage()._cdata, number))
        found.append(first.setdefault(id(tensor), number))
    return tuple(found)


def has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)


def contents(value: Any) -> Hashable:
    """Returns a copy of what one of `CONTENTS` holds."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return frozenset(value) if isinstance(value, set) else bytes(value)


class Search:
    """One pass over all that some roots reach. `search` repeats it until it has met no new name."""

    def __init__(self, roots: dict[str, Any], names: set[str], run: Code, is_wide: bool) -> None:
        self.places: list[Place] = []
        self.containers: list[tuple[str, Any]] = []  # the dicts and lists that a function may change
        self.sized: list[Any] = []  # those whose length counts
        self.tensors: list[Place] = []  # the places that hold one
        self.facts: list[tuple[str, Hashable]] = []  # all but the places' own values that a trace depends on
        self.objects: list[tuple[str, Any]] = []
        self.numbers: dict[int, int] = {}  # each object's number among those, by its id
        self._names = names
        self._run = run
        self._is_wide = is_wide
        self._waiting: deque[tuple[str, Any]] = deque()
        self._opened: set[Hashable] = set()
        for name, root in roots.items():
            self._add(Place(name, (root,), 0, is_attribute=False))
        for name in MODULE_HOOKS:
            self._reach(f"torch's global{name}", getattr(torch.nn.modules.module, f"_global{name}"))
        self._reach("torch's global optimizer hooks", _global_optimizer_pre_hooks)
        self._add(Place("torch's validate_args", Distribution, "_validate_args", is_attribute=True))
        self._open_all()
        for code, namespace in run.items():  # A library may have called it, from a table of its own.
            self._open_code(code, namespace)
        self._open_all()

    def describe(self, followed: set[str]) -> tuple[tuple[str, Hashable], ...]:
        """Returns what must be equal for a program to hold. Of a followed number, that is only its type."""
        found = [(place.path, self._describe(place, followed)) for place in self.places]
        shared = sharing([place.value for place in self.tensors])
        return *found, *self.facts, ("the memory that tensors share", shared)

    def followed_places(self, followed: set[str]) -> list[Place]:
        return [place for place in self.places if _is_followed(place, followed)]

    def _describe(self, place: Place, followed: set[str]) -> Any:
        value = place.value
        if _is_followed(place, followed):
            return number_kind(value)
        if issubclass(type(value), CONSTANTS) or number_kind(value):
            return describe_constant(value)
        if issubclass(type(value), torch.Tensor):
            return layout(value)
        return type(value), self.numbers[id(value)]

    def _add(self, place: Place) -> None:
        if len(self.places) >= MOST_PLACES:
            raise NotCompiled(
                f"A compiled function may reach {MOST_PLACES:,} Python values, and {place.path} is one more. "
                "Read large data outside the function, and pass what it needs as an argument."
            )
        value = place.get()
        place.value = value
        self.places.append(place)
        if issubclass(type(value), torch.Tensor):
            self.tensors.append(place)
        if not (issubclass(type(value), CONSTANTS) or number_kind(value)):
            self._reach(place.path, value)

    def _reach(self, path: str, value: Any) -> None:
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append((path, value))
            self._waiting.append((path, value))

    def _open_all(self) -> None:
        while self._waiting:
            self._open(*self._waiting.popleft())

    def _open(self, path: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self._open_tensor(path, value)
        elif issubclass(kind, CONTENTS):
            self.facts.append((path, contents(value)))
        elif kind is weakref.ref:
            self._add(Place(f"{path}()", (value(),), 0, is_attribute=False))
        elif kind in weakref.ProxyTypes:
            self._add(Place(f"{path}()", (value.__repr__.__self__,), 0, is_attribute=False))
        elif kind is FunctionType:
            self._open_function(path, value)
        elif issubclass(kind, type):
            self.facts.append((path, value))
            self._open_class(value, is_made=True)
        elif issubclass(kind, ModuleType):
            self.facts.append((path, value))
            if not sources.is_library(value.__name__):
                self._add_globals(vars(value), self._names)
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            raise NotCompiled(
                f"{path} is an iterator, which cannot be compiled. Advance it outside the function."
            )
        elif _has_hidden_state(kind):
            if not self._is_wide:  # Only code that never runs may lead a wide search here.
                raise NotCompiled(
                    f"{path} is a {kind.__name__}, whose changes a program would not see. Read it outside "
                    "the function, and pass its value in."
                )
        elif not (issubclass(kind, (*GENERATORS, torch.Generator)) or _is_compilers(kind)):
            self._open_object(path, value)

    def _open_tensor(self, path: str, tensor: torch.Tensor) -> None:
        can_learn = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        if can_learn:
            self._add(Place(f"{path}.grad", tensor, "grad", is_attribute=True))
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if can_learn or getattr(tensor, name):
                self._add(Place(f"{path}.{name}", tensor, name, is_attribute=True))
        if self._named(vars(tensor)):
            self._add_attributes(path, vars(tensor), self._named(vars(tensor)))

    def _open_function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        self.facts.append((path, code))
        is_users = not sources.is_library(function.__globals__.get("__name__"))
        if is_users and not (self._is_wide or code in self._run):
            return
        if (
            is_users
            and code not in self._run
            and FAR_REACHING.match(str(function.__globals__.get("__name__")))
        ):
            self._names |= sources.names_in(code).attributes
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            place = Place(f"{name} (in {code.co_name})", cell, "cell_contents", is_attribute=True)
            if (is_users or callable(place.get())) and self._is_new(id(cell)):
                self._add(place)
        if not is_users:
            return
        self._open_code(code, function.__globals__)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add(Place(f"{path}.{name}", function, name, is_attribute=True))
        if vars(function):
            self._add_attributes(path, vars(function), self._named(vars(function)))

    def _open_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        names = sources.names_in(code)
        self._names |= names.attributes
        self._add_globals(namespace, names.globals)
        for name in sorted(names.imports):
            for module in (name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}"):
                if module in sys.modules:
                    self._reach(module, sys.modules[module])

    def _add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        module = namespace.get("__name__")
        if self._is_new(id(namespace)):
            self.containers.append((str(module), namespace))
        for name in sorted(namespace.keys() & names):
            if self._is_new((id(namespace), name)):
                self._add(Place(f"{module}.{name}", namespace, name, is_attribute=False))

    def _open_class(self, kind: type, *, is_made: bool) -> None:
        """Adds what the user's part of a class holds. `is_made` says that the function may construct one."""
        for base in kind.__mro__:
            if sources.is_library(base.__module__):
                continue
            if self._is_new(base):
                self.sized.append(vars(base))
            for name, member in vars(base).items():
                is_special = name.startswith("__") and type(member) in (FunctionType, staticmethod)
                is_called = is_special and (is_made or name not in UNCALLED)
                is_named = name in self._names or ("*" in self._names and not name.startswith("_"))
                is_implied = name in ("forward", "backward", "setup_context") or _overrides_torch(base, name)
                if (is_called or is_named or is_implied) and self._is_new((base, name)):
                    is_data = not hasattr(type(member), "__get__")
                    self._add(
                        Place(f"{base.__name__}.{name}", base if is_data else vars(base), name, is_data)
                    )

    def _open_object(self, path: str, value: Any) -> None:
        kind = type(value)
        self._open_class(kind, is_made=False)
        if issubclass(kind, dict | MappingProxyType | list | tuple | deque):
            self._add_items(path, value)
        elif kind is MethodType:
            self._reach_parts(path, value, "__self__", "__func__")
            return
        elif issubclass(kind, property):
            self._reach_parts(path, value, "fget", "fset")
        elif issubclass(kind, staticmethod | classmethod):
            self._reach_parts(path, value, "__func__")
        elif issubclass(kind, functools.partial):
            self._reach_parts(path, value, "func", "args", "keywords")
        elif kind is functools.cached_property:
            self._reach_parts(path, value, "func")
        elif kind is FIELD:
            self.facts.append((path, value.__reduce__()[1][0]))  # That is its place in the tuple.
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.facts.append((path, Identity(value)))
            self._names.update(re.findall(r"\w+", repr(value)))  # Only its text tells which names it reads.
        elif inspect.isbuiltin(value):
            if value in (getattr, hasattr):  # It may be called with any name.
                self._names.add("*")
            self.facts.append((path, value))
            self._reach_parts(path, value, "__self__")
        elif _is_opaque(kind):
            self.facts.append((path, Identity(value)))
        for base in kind.__mro__:
            if vars(base).get("__slots__"):
                slots = [name for name, each in vars(base).items() if type(each) is MemberDescriptorType]
                for name in self._named(slots):
                    self._add(Place(f"{path}.{name}", value, name, is_attribute=True))
        if kind.__dictoffset__ and not (issubclass(kind, dict) and sources.is_library(kind.__module__)):
            self._open_instance(path, value, vars(value))

    def _open_instance(self, path: str, value: Any, attributes: dict[str, Any]) -> None:
        bases = [base for base in type(value).__mro__ if base.__module__.startswith("torch.")]
        names = self._named(attributes)
        if isinstance(value, torch.optim.Optimizer):
            for name in sorted({*names, *OPTIMIZER_STATE}.intersection(attributes) - {"step"}):
                self._add(Place(f"{path}.{name}", attributes, name, is_attribute=False))
            return
        if bases == [torch.nn.Module]:
            names = [name for name in attributes if name in names or name in (*MODULE_STATE, "forward")]
        elif bases or isinstance(value, UserDict | UserList | ChainMap):
            names = list(attributes)
        if torch.nn.Module in bases:
            names = [name for name in names if name not in UNREAD_BY_MODULES]
            for name in MODULE_HOOKS:
                self._reach(f"{path}.{name}", attributes[name])
        self._add_attributes(path, attributes, names)

    def _add_attributes(self, path: str, attributes: dict[str, Any], names: Iterable[str]) -> None:
        self.containers.append((path, attributes))
        self.sized.append(attributes)
        for name in names:
            self._add(Place(f"{path}.{name}", attributes, name, is_attribute=False))

    def _add_items(self, path: str, items: Any) -> None:
        if not isinstance(items, tuple):
            self.containers.append((path, items))
            self.sized.append(items)
        self.facts.append((f"the length of {path}", len(items)))
        keys = list(items) if isinstance(items, dict | MappingProxyType) else range(len(items))
        owner_path, _, name = path.rpartition(".")
        if name.startswith("param_groups[") and isinstance(items, dict):
            keys = sorted(items, key=str)  # An optimizer's load_state_dict puts them in another order.
        for number, key in enumerate(keys):
            if name in MODULE_STATE:
                inner = f"{owner_path}.{key}"
            elif isinstance(key, CONSTANTS):
                inner = f"{path}[{key!r}]"
            else:
                inner = f"{path}[{number}]"
                self._add(Place(f"a key of {path}", (key,), 0, is_attribute=False))
            self._add(Place(inner, items, key, is_attribute=False))

    def _reach_parts(self, path: str, value: Any, *names: str) -> None:
        for name in names:
            inner = "self" if name == "__self__" and "." not in path else f"{path}.{name}"
            self._add(Place(inner, (getattr(value, name),), 0, is_attribute=False))

    def _named(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._names or name in ALWAYS_READ or "*" in self._names]

    def _is_new(self, key: Hashable) -> bool:
        is_new = key not in self._opened
        self._opened.add(key)
        return is_new


def search(roots: dict[str, Any], run: Code, *, is_wide: bool = False) -> Search:
    """Returns all that the roots lead to by the names in the code that has `run`, or if wide in any code."""
    names = {name for code in run for name in sources.names_in(code).attributes}
    if is_open(run):
        names.add("*")
    while True:
        known = len(names)
        found = Search(roots, names, run, is_wide)
        if len(names) == known:
            return found


def is_open(run: Code) -> bool:
    """Says whether this code may read any attribute, whatever its name."""
    return any(sources.names_in(code).is_open for code in run)


class Identity:
    """Is equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _is_followed(place: Place, followed: set[str]) -> bool:
    return place.path in followed and place.can_be_set and bool(number_kind(place.value))


def _has_hidden_state(kind: type) -> bool:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    is_known = any(sources.is_library(each) and each.lstrip("_") in WITH_HIDDEN_STATE for each in packages)
    return kind is memoryview or (is_known and not issubclass(kind, LOCKS))


def _is_opaque(kind: type) -> bool:
    """Says whether its objects may hold what a search does not find: in C, or under a library's own names."""
    if not (kind.__dictoffset__ or hasattr(kind, "__slots__")):
        return True
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        is_in_c = inspect.isbuiltin(vars(base).get("__new__"))
        if (is_in_c or sources.is_library(base.__module__)) and package not in SEARCHED_WHOLE:
            return True
    return False


def _is_compilers(kind: type) -> bool:
    return str(kind.__module__).startswith("harness.compiler.")


def _overrides_torch(kind: type, name: str) -> bool:
    """Says whether torch's own code may call this method, as a distribution calls its transform's."""
    if name.startswith("__") or type(vars(kind)[name]) not in (FunctionType, property):
        return False
    return any(base.__module__.startswith("torch.") and name in vars(base) for base in kind.__mro__)
