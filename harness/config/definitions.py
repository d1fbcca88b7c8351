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
    """Returns `module:Name`, as a setting names a class or a function."""
    name = getattr(value, "__qualname__", "<")
    if "<" in name:
        raise Refused(
            f"{getattr(value, '__name__', value)} is a lambda or is defined inside a function, so no "
            "other process can import it. Define it at the top level of its file or cell."
        )
    return f"{value.__module__}:{name}"


def home_of(name: str) -> Path | None:
    """Returns the folder that a module is imported from, unless it is installed or is the caller itself."""
    module = sys.modules.get(name.partition(".")[0])
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    place = next(iter(places))
    if name == "__main__" or not place:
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
        match = _IN_MAIN.fullmatch(node) if isinstance(node, str) else None
        if match:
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
    """Gathers the wanted definitions of the caller's module, and all that they name."""

    def __init__(self, main: ModuleType, wanted: list[str]) -> None:
        self.homes: set[Path] = set()
        self._names = vars(main)
        self._head: set[str] = set()  # the lines of imports and constants
        self._definitions: dict[str, str] = {}
        self._needs: dict[str, set[str]] = {}  # what each needs while it is being defined
        for name in wanted:
            if name not in self._names:
                raise Refused(f"The calling file or notebook has no {name}. {REMEDY}")
            self._add(name, name)

    def source(self) -> str:
        head = sorted(self._head, key=lambda line: (not line.startswith(("import", "from")), line))
        if self._names.get("annotations") is __future__.annotations:
            head.insert(0, "from __future__ import annotations")
        needs = {}
        for name, used in sorted(self._needs.items()):
            needs[name] = sorted(other for other in used if other in self._needs and other != name)
        try:
            body = [self._definitions[name] for name in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            raise Refused(
                f"{error.args[1][0]} cannot be archived: it is defined in terms of itself. {REMEDY}"
            ) from None
        source = "\n\n\n".join(["\n".join(head), *body]) + "\n"
        if len(source) > MAX_CHARACTERS:
            raise Refused(
                f"What the run needs of the calling file is over {MAX_CHARACTERS:,} characters. {REMEDY}"
            )
        return source

    def _add(self, name: str, user: str) -> None:
        """Adds a global of the caller. `user` is the definition that names it."""
        if name in self._definitions or name not in self._names or name.startswith("__"):
            return
        value = self._names[name]
        if isinstance(value, ModuleType):
            self._import(value, f"import {value.__name__} as {name}")
            return
        if getattr(value, "__module__", None) == "__main__" and hasattr(value, "__qualname__"):
            self._define(name, value)
            return
        place = _importable(value)
        if place:
            module, own_name = place
            self._import(sys.modules[module], f"from {module} import {own_name} as {name}")
            return
        text = self._literal(value)
        if not text:
            raise Refused(
                f"{user} cannot be archived: it uses the global {name}, which is a {type(value).__name__}. "
                f"Make that inside {user}, or pass it as a setting."
            )
        self._head.add(f"{name} = {text}")

    def _define(self, name: str, value: Any) -> None:
        own_name = name_of(value).partition(":")[2]
        if own_name != name:  # It is a second name for another definition.
            outermost = own_name.partition(".")[0]
            self._definitions[name] = f"{name} = {own_name}"
            self._needs[name] = {outermost}
            self._add(outermost, name)
            return
        node = next(_definitions_of(value, self._names), None)
        if not node:
            raise Refused(f"{name} cannot be archived, since Python has not kept its source. {REMEDY}")
        self._definitions[name] = ast.unparse(node)
        table = symtable.symtable(self._definitions[name], name, "exec")
        self._needs[name] = set(_globals(table, at_definition=True))
        for used in sorted(_globals(table, at_definition=False)):
            self._add(used, name)
        self._import_submodules(node)

    def _import_submodules(self, node: Definition) -> None:
        """Imports each `a.b` that a definition uses, since `import a.b` leaves only `a` among the globals."""
        for dotted in {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Attribute)}:
            first, _, rest = dotted.partition(".")
            top = self._names.get(first)
            if isinstance(top, ModuleType) and f"{top.__name__}.{rest}" in sys.modules:
                self._head.add(f"import {top.__name__}.{rest} as _")

    def _import(self, module: ModuleType, line: str) -> None:
        self._head.add(line)
        home = home_of(module.__name__)
        if home:
            self.homes.add(home)

    def _literal(self, value: Any) -> str | None:
        """Returns source code for a plain value, or None for any other."""
        dtype_kind = getattr(getattr(value, "dtype", None), "kind", "O")
        if type(value).__module__ == "numpy" and dtype_kind in "biuf":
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
    """Returns the module and the name by which a value can be imported, or None."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", "")
    if not isinstance(module, str) or module == "__main__":
        return None
    if getattr(sys.modules.get(module), str(name), None) is not value:
        return None
    return module, name


def _definitions_of(value: Any, names: dict[str, Any]) -> Iterator[Definition]:
    """Yields the likeliest first: the one that holds the value's own code, or else the latest of its name."""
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
        if isinstance(child, Definition):
            yield child
        else:
            yield from _top_level(child)


def _globals(table: symtable.SymbolTable, *, at_definition: bool) -> Iterator[str]:
    """Yields the globals that the code reads, or only those that it reads while it is being defined."""
    is_class = isinstance(table, symtable.Class)
    for symbol in table.get_symbols():
        may_be_global = symbol.is_global() or (is_class and symbol.is_assigned())  # as in `rate = rate`
        if may_be_global and symbol.is_referenced():
            yield symbol.get_name()
    for inner in table.get_children():
        if isinstance(inner, symtable.Class) or not at_definition:
            yield from _globals(inner, at_definition=at_definition)
