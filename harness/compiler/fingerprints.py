"""Gives digests of code and of Python's state, which are equal in two processes only if those are."""

import hashlib
import inspect
import operator
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, EllipsisType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np
import torch

from harness.compiler import encoding, places, sources
from harness.compiler.encoding import NotStored
from harness.kernels import library
from harness.util import assets

# The text of each of these tells all about it.
TOLD_BY_TEXT = (
    *places.CONSTANTS,
    complex,
    EllipsisType,
    np.ufunc,
    torch.layout,
    torch.memory_format,
    MethodDescriptorType,
    WrapperDescriptorType,
)
TOLD_BY_ARGUMENTS = (slice, operator.attrgetter, operator.itemgetter, operator.methodcaller)
WITHOUT_STATE = (object, *places.LOCKS)


def digest(value: Any) -> str:
    """Returns the digest of a signature or a description. Raises NotStored if a part has none."""
    return hashlib.sha256(repr(_Plain().of(value)).encode()).hexdigest()[:40]


def of_state(search: places.Search, description: tuple[tuple[str, Any], ...]) -> str:
    """Returns the digest of a search's description. A refusal names the place."""
    for path, value in search.objects:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            raise NotStored(f"{path} is an array of objects")
    plain = _Plain()
    found = []
    for path, each in description:
        try:
            found.append((path, plain.of(each)))
        except NotStored as error:
            raise NotStored(f"it reads {path}, where {error}") from None
    return hashlib.sha256(repr(found).encode()).hexdigest()


def of_code(code: CodeType, namespace: dict[str, Any]) -> str:
    return f"{namespace.get('__name__')}:{_of_code(code)}"


@cache
def of_software() -> str:
    """Returns the digest of all that turns a function into a program."""
    versions = [sys.version, str(sys.flags.optimize), str(torch.__version__), np.__version__]
    return digest([*versions, assets.source_digest(), library.instructions()])


def of_users_files() -> dict[str, str]:
    """Returns the digest of each imported module that is not installed. Any may have patched torch."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    found = {}
    for name, module in list(sys.modules.items()):
        is_plain = type(module) is ModuleType and name.partition(".")[0] != "harness"
        file = vars(module).get("__file__") if is_plain else None
        if isinstance(file, str) and not file.startswith(tuple(installed)) and "-packages" not in file:
            found[name] = _of_file(file)
    return found


class _Plain:
    """Turns values into strings, numbers and lists of those."""

    def __init__(self) -> None:
        self._classes: dict[type, Any] = {}

    def of(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value
        if kind in (tuple, list, torch.Size):
            return list(map(self.of, value))
        if kind is bytes:
            return ["bytes", hashlib.sha256(value).hexdigest()]
        if kind is frozenset:
            return ["set", *sorted(repr(self.of(each)) for each in value)]
        if kind is CodeType:
            return _of_code(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return ["module", value.__name__, _version(value.__name__)]
        if issubclass(kind, np.dtype):
            return ["dtype", str(value)]
        if issubclass(kind, TOLD_BY_TEXT):
            return [self._class(kind), repr(value)]
        if inspect.isbuiltin(value):  # What it is bound to has a place of its own.
            return ["builtin", value.__module__, value.__qualname__, _version(value.__module__)]
        if kind is places.Identity:
            return self._opaque(value.value)
        raise NotStored(f"a {kind.__name__} cannot be compared with that of another process")

    def _class(self, kind: type) -> Any:
        if kind not in self._classes:  # Its number tells two classes of one name apart.
            names = [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__]
            self._classes[kind] = [len(self._classes), *names, _version(kind.__module__)]
        return self._classes[kind]

    def _opaque(self, value: Any) -> Any:
        """Describes an object that a search cannot look into."""
        kind = type(value)
        if kind in WITHOUT_STATE:
            return kind.__name__
        if kind in TOLD_BY_ARGUMENTS:
            return self.of(value.__reduce__())
        if issubclass(kind, (*TOLD_BY_TEXT, np.dtype)):
            return self.of(value)
        module = getattr(value, "__module__", None)
        if isinstance(module, str) and (sources.is_library(module) or module.startswith("harness.")):
            with suppress(NotStored):
                return encoding.name_of(value)
        raise NotStored(f"a {kind.__name__} cannot be compared with that of another process")


def _of_code(code: CodeType) -> str:
    """Returns the digest of all in a piece of code but its file's path, which a restart may change."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    lines = code.co_firstlineno, code.co_linetable
    return digest([counts, names, lines, code.co_code, code.co_exceptiontable, code.co_consts])


def _version(module: Any) -> str | None:
    package = sys.modules.get(str(module).partition(".")[0])
    version = getattr(package, "__dict__", {}).get("__version__")
    return None if version is None else str(version)


@cache
def _of_file(file: str) -> str:
    try:
        with Path(file).open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()[:24]
    except OSError:
        return "unreadable"
