"""Tells what kind of thing a value is, and finds a class or a function again by its name."""

import dataclasses
import enum
import inspect
import io
import random
import sys
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from harness.config.values import Section
from harness.util import trees

KIND = "$kind"
PLAIN = (type(None), bool, int, float, str, bytes)
CONTAINERS = {
    each.__name__: each
    for each in (list, tuple, deque, dict, OrderedDict, Counter, set, frozenset, SimpleNamespace)
}
# Objects of these packages lead out of the process, or to what the job saves by itself.
HANDLE_PACKAGES = (
    "_csv",
    "_io",
    "_thread",
    "concurrent",
    "csv",
    "harness.config",
    "harness.envs",
    "harness.job",
    "harness.replay",
    "harness.rl.features",
    "harness.storage",
    "harness.worker",
    "logging",
    "matplotlib",
    "mlflow",
    "multiprocessing",
    "ray.util.metrics",
    "rich",
    "socket",
    "stable_baselines3.common.logger",
    "subprocess",
    "tempfile",
    "tensorboard",
    "tensorboardX",
    "threading",
    "torch.utils.hooks",
    "torch.utils.tensorboard",
    "tqdm",
    "typing",
    "wandb",
    "weakref",
)
# What these classes hold only declares their members or their fields.
DECLARATIVE = (enum.Enum, Section, tuple)
HEAP_TYPE = 1 << 9
IMMUTABLE_TYPE = 1 << 8


class Access(NamedTuple):
    """How to get and to set an object's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def name_of(code: Any) -> str:
    """Returns `module:Name` for a class or a function, and `module:` for a module."""
    if isinstance(code, ModuleType):
        return f"{code.__name__}:"
    name = f"{getattr(code, '__module__', None)}:{getattr(code, '__qualname__', type(code).__name__)}"
    if isinstance(code, FunctionType) and code.__name__ == "<lambda>":
        return f"{name} at line {code.__code__.co_firstlineno}"
    return name


def find(name: str) -> Any:
    """Returns what `name_of` gave this name, or None. It imports nothing."""
    module, _, inner = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in filter(None, inner.split(".")):
        found = getattr(found, part, None)
    return found


def is_users(code: Any) -> bool:
    """Says whether a class, a function or a module is from the user's files, and not an installed package."""
    if isinstance(code, FunctionType):
        namespace = code.__globals__
    elif isinstance(code, ModuleType):
        namespace = vars(code)
    elif isinstance(code, type):
        namespace = {"__name__": code.__module__, "__file__": getattr(find_module(code), "__file__", None)}
    else:
        return False
    return is_users_namespace(namespace)


def is_users_namespace(namespace: dict[str, Any]) -> bool:
    return _is_users_file(str(namespace.get("__name__")), namespace.get("__file__"))


def find_module(kind: type) -> ModuleType | None:
    return sys.modules.get(str(kind.__module__))


@cache
def _is_users_file(module: str, file: str | None) -> bool:
    package = module.partition(".")[0]
    if package == "harness":
        return False
    if file is None:
        return package == "__main__"
    path = PurePath(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not path.is_relative_to(PurePath(random.__file__).parent)


def is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | ModuleType)


def is_made_by_code(value: Any) -> bool:
    """Says whether it is code, or something else that a new process makes for itself."""
    is_torch_name = name_of(type(value)) in ("torch:device", "torch:dtype")
    return is_torch_name or is_code(value) or isinstance(value, Section | PurePath | np.dtype)


def is_handle(value: Any) -> bool:
    """Says whether it is a lock, a file, a logger or the like, which holds no state of training."""
    kind: type = type(value)
    return _is_handle_type(kind)


@cache
def _is_handle_type(kind: type) -> bool:
    if kind in weakref.ProxyTypes or issubclass(kind, Section | io.IOBase):
        return True
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or hasattr(kind, "state_dict"):
        return False
    prefixes = tuple(f"{package}." for package in HANDLE_PACKAGES)
    return f"{kind.__module__}.".startswith(prefixes)


def own_access(value: Any) -> Access | None:
    """Returns an object's `state_dict` and `load_state_dict`, if it has both."""
    with suppress(
        Exception
    ):  # For a name that it lacks, a dict of attributes or a client may raise anything.
        if callable(value.state_dict) and not isinstance(value, type):
            return Access(value.state_dict, value.load_state_dict)
    return None


def generator_access(value: Any) -> Access | None:
    """Returns how to get and to set the state of a random generator."""
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Access(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState) or name_of(type(value)) == "torch._C:Generator":
        return Access(value.get_state, value.set_state)
    return None


def new_generator(type_name: str, state: Any) -> Any:
    """Returns a random generator that can take this stored state, or None."""
    kind = find(type_name)
    if kind is np.random.Generator:
        bits = getattr(np.random, state["bit_generator"])
        return kind(bits()) if issubclass(bits, np.random.BitGenerator) else None
    if kind in (random.Random, np.random.RandomState) or type_name == "torch._C:Generator":
        return kind()
    return None


def container_name(kind: type) -> str | None:
    """Returns the name of a container's class, or None if a restarted process could not make one from it."""
    if kind in CONTAINERS.values():
        return kind.__name__
    return name_of(kind) if find_container(name_of(kind)) is kind else None


def find_container(name: str) -> type | None:
    """Returns a plain container, a named tuple or a dataclass."""
    if name in CONTAINERS:
        return CONTAINERS[name]
    found = find(name)
    if not isinstance(found, type):
        return None
    if dataclasses.is_dataclass(found) or hasattr(found, "_fields") or name == "torch:Size":
        return found
    return None


def is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return (is_dataclass and hasattr(value, "__dict__")) or isinstance(value, SimpleNamespace)


@cache
def is_plain_class(kind: type) -> bool:
    """Says whether it is written in Python throughout, so that its objects have no state but attributes."""
    for base in kind.__mro__[:-1]:
        if base.__module__ == "typing":
            continue
        if not base.__flags__ & HEAP_TYPE or base.__flags__ & IMMUTABLE_TYPE:
            return False
        if inspect.isbuiltin(vars(base).get("__new__")):
            return False
    return kind is not object


def find_plain_class(name: str) -> type | None:
    """Returns a class whose objects may be made from their attributes alone, or None.

    Python's own are left out, since some of them act on files or processes when they are collected.
    """
    found = find(name)
    if not (isinstance(found, type) and is_plain_class(found)):
        return None
    is_pythons = found.__module__.partition(".")[0] in sys.stdlib_module_names and not is_users(found)
    return None if is_pythons else found


def is_storable(array: Any) -> bool:
    return array.dtype.str in trees.DTYPES
