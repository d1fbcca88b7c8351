"""Classes and functions of the calling script or notebook, as the source of one module that workers import.

It holds them and all that they name, and nothing else of the caller runs again. Nothing is pickled.
"""

import __future__

import ast
import graphlib
import inspect
import linecache
import math
import re
import symtable
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.config import DEFINITIONS_MODULE
from harness.config.schema import Config, validate
from harness.errors import Refused
from harness.util.assets import PACKAGE_DIR
from harness.util.units import KIB

MAX_CHARACTERS = 256 * KIB
REMEDY = (
    "Put it in a file of its own, such as mine.py (in a notebook, begin its cell with `%%writefile "
    "mine.py`), and import it from there."
)
_IN_MAIN = re.compile(r"__main__[:.](\w+)((?:\.\w+)*)")
_INSTALLED = {"site-packages", "dist-packages"}

Definition = ast.ClassDef | ast.FunctionDef


def name_of(value: Any) -> str:
    """As a setting names a class or a function."""
    if "<" in (name := getattr(value, "__qualname__", "<")):
        raise Refused(
            f"{getattr(value, '__name__', value)} is a lambda or is defined inside a function, so no "
            "other process can import it. Define it at the top level of its file or cell."
        )
    return f"{value.__module__}:{name}"


def home_of(name: str) -> Path | None:
    """The folder that a module is imported from, unless it is installed or is the caller itself."""
    module = sys.modules.get(name.partition(".")[0])
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    if name == "__main__" or not (place := next(iter(places))):
        return None
    path = Path(place).resolve()
    is_installed = (
        _INSTALLED & set(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or path == PACKAGE_DIR
    )
    return None if is_installed else path.parent


def embed(config: Config) -> Config:
    """Turns each `__main__:Name` in the config into a name in env.definitions."""
    wanted: list[str] = []

    def rename(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: rename(item) for key, item in node.items()}
        if isinstance(node, list):
            return list(map(rename, node))
        if isinstance(node, str) and (match := _IN_MAIN.fullmatch(node)):
            wanted.append(match[1])
            return f"{DEFINITIONS_MODULE}:{match[1]}{match[2]}"
        return node

    values = rename(config.plain())
    if not wanted:
        return config
    module = _Module(sys.modules["__main__"], wanted)
    values["env"]["definitions"] = module.source()
    values["env"]["code"] = config.env.code or code_folder(module.homes)
    return validate(values)


def code_folder(homes: set[Path]) -> str | None:
    if len(homes) > 1:
        raise Refused(f"Your modules are in {' and '.join(sorted(map(str, homes)))}. Put them in one folder.")
    return str(next(iter(homes))) if homes else None


class _Module:
    def __init__(self, main: ModuleType, wanted: list[str]) -> None:
        self.homes: set[Path] = set()
        self._names, self._head = vars(main), set[str]()
        self._definitions: dict[str, str] = {}
        self._needs: dict[str, set[str]] = {}  # what each needs while it is being defined
        for name in wanted:
            if name not in self._names:
                raise Refused(f"The calling file or notebook has no {name}. {REMEDY}")
            self._add(name, name)

    def source(self) -> str:
        lazy = self._names.get("annotations") is __future__.annotations
        head = sorted(self._head, key=lambda line: (not line.startswith(("import", "from")), line))
        needs = {name: sorted(own & self._needs.keys() - {name}) for name, own in sorted(self._needs.items())}
        try:
            body = [self._definitions[name] for name in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            raise Refused(
                f"{error.args[1][0]} cannot be archived: it is defined in terms of itself. {REMEDY}"
            ) from None
        source = (
            "\n\n\n".join(["\n".join(["from __future__ import annotations"] * lazy + head), *body]) + "\n"
        )
        if len(source) > MAX_CHARACTERS:
            raise Refused(
                f"What the run needs of the calling file is over {MAX_CHARACTERS:,} characters. {REMEDY}"
            )
        return source

    def _add(self, name: str, user: str) -> None:
        if name in self._definitions or name not in self._names or name.startswith("__"):
            return
        value = self._names[name]
        if isinstance(value, ModuleType):
            self._import(value, f"import {value.__name__} as {name}")
        elif getattr(value, "__module__", None) == "__main__" and hasattr(value, "__qualname__"):
            self._define(name, value)
        elif place := _importable(value):
            self._import(sys.modules[place[0]], f"from {place[0]} import {place[1]} as {name}")
        elif text := self._literal(value):
            self._head.add(f"{name} = {text}")
        else:
            raise Refused(
                f"{user} cannot be archived: it uses the global {name}, which is a {type(value).__name__}. "
                f"Make that inside {user}, or pass it as a setting."
            )

    def _define(self, name: str, value: Any) -> None:
        if (own := name_of(value).partition(":")[2]) != name:
            self._definitions[name], self._needs[name] = f"{name} = {own}", {own.partition(".")[0]}
            return self._add(own.partition(".")[0], name)
        if not (node := next(_definitions_of(value, self._names), None)):
            raise Refused(f"{name} cannot be archived, since Python has not kept its source. {REMEDY}")
        self._definitions[name] = source = ast.unparse(node)
        table = symtable.symtable(source, name, "exec")
        self._needs[name] = set(_globals(table, at_definition=True))
        for used in sorted(_globals(table, at_definition=False)):
            self._add(used, name)
        for dotted in {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Attribute)}:
            first, _, rest = dotted.partition(".")  # `import a.b` leaves only `a` behind.
            if (
                isinstance(top := self._names.get(first), ModuleType)
                and f"{top.__name__}.{rest}" in sys.modules
            ):
                self._head.add(f"import {top.__name__}.{rest} as _")

    def _import(self, module: ModuleType, line: str) -> None:
        self._head.add(line)
        if home := home_of(module.__name__):
            self.homes.add(home)

    def _literal(self, value: Any) -> str | None:
        if (
            type(value).__module__ == "numpy"
            and getattr(getattr(value, "dtype", None), "kind", "O") in "biuf"
        ):
            self._head.add("import numpy as _numpy")
            return f"_numpy.array({self._literal(value.tolist())}, {value.dtype.name!r})[()]"
        if type(value) is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if type(value) in (type(None), bool, int, float, str, bytes, range):
            return repr(value)
        if type(value) not in (list, tuple, set, frozenset, dict):
            return None
        items = list(map(self._literal, value.items() if isinstance(value, dict) else value))
        return f"{type(value).__name__}([{', '.join(map(str, items))}])" if all(items) else None


def _importable(value: Any) -> tuple[str, str] | None:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    is_there = isinstance(module, str) and getattr(sys.modules.get(module), str(name), None) is value
    return (str(module), name) if is_there and module != "__main__" else None


def _definitions_of(value: Any, names: dict[str, Any]) -> Iterator[Definition]:
    """The likeliest first: the one that holds the value's own code, or else the latest of its name."""
    parts = vars(value).values() if isinstance(value, type) else [inspect.unwrap(value)]
    codes = [part.__code__ for part in parts if inspect.isfunction(part) and part.__globals__ is names]
    places = [("".join(linecache.getlines(code.co_filename)), code.co_firstlineno) for code in codes]
    cells = ["".join(linecache.getlines(names.get("__file__", ""))), *reversed(names.get("In", []))]
    for source, line in [*places, *((cell, 0) for cell in cells)]:
        with suppress(SyntaxError):
            for node in reversed(list(_top_level(ast.parse(source)))):
                first = min(each.lineno for each in (node, *node.decorator_list))
                if node.name == value.__name__ and (not line or first <= line <= (node.end_lineno or line)):
                    yield node


def _top_level(node: ast.AST) -> Iterator[Definition]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, Definition) else _top_level(child)


def _globals(table: symtable.SymbolTable, *, at_definition: bool) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    if isinstance(table, symtable.Class):  # `rate = rate` in a class reads the global.
        yield from (
            each.get_name() for each in table.get_symbols() if each.is_assigned() and each.is_referenced()
        )
    for inner in table.get_children():
        if isinstance(inner, symtable.Class) or not at_definition:
            yield from _globals(inner, at_definition=at_definition)
