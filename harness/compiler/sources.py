"""Tells the user's code from a library's, and finds the user's line that is running."""

import dis
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from types import CodeType
from typing import Any

from harness.errors import Refused

# What these keep in their own globals and classes does not change what a function of tensors computes.
LIBRARIES = frozenset({"torch", "numpy", "pydantic", "pydantic_core", "typing_extensions"})
OWN_PACKAGES = ("harness.compiler.", "harness.kernels.", "harness.util.")
GLOBAL_ACCESSES = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
REFLECTIONS = frozenset({"vars", "__dict__", "attrgetter", "asdict", "astuple", "model_dump"})

Code = dict[CodeType, dict[str, Any]]  # each piece with its globals


class NotCompiled(Refused):
    """The function does something that a program of the kernels would not repeat."""


@cache
def is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:
        return _is_pythons_own(package)
    if package.startswith("namedtuple_"):  # Python has written that code itself.
        return True
    return package in LIBRARIES or f"{module}.".startswith(OWN_PACKAGES)


def _is_pythons_own(package: str) -> bool:
    """Says whether a module with a standard name is the standard one, and not a file of the user's."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def users_line() -> str:
    """Returns the file and the number of the user's innermost line that is running."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{line}"
    return "no line of yours"


def refusal(what: str, remedy: str) -> NotCompiled:
    """Returns the error for something that the user's innermost line is doing now."""
    return NotCompiled(f"{what} cannot be compiled, at {users_line()}. {remedy}")


@dataclass(frozen=True)
class Names:
    """What some code may read or write."""

    attributes: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    is_open: bool  # It works out an attribute's name, so it may read any.


@cache
def names_in(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))
    own_globals = {each.argval for each in instructions if each.opname in GLOBAL_ACCESSES}
    attributes = {each.argval for each in instructions if each.opcode in dis.hasname} - own_globals
    attributes |= {each.argval for each in instructions if each.opname.endswith(("_ATTR", "_METHOD"))}
    attributes |= {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    if "globals" in own_globals:
        own_globals |= attributes
    imports = {each.argval for each in instructions if each.opname in ("IMPORT_NAME", "IMPORT_FROM")}
    is_open = bool(REFLECTIONS.intersection(code.co_names))
    for place, each in enumerate(instructions):
        if each.opname in GLOBAL_ACCESSES and each.argval == "getattr":
            is_open |= not _has_constant_name(instructions[place + 1 :])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            attributes |= inner.attributes
            own_globals |= inner.globals
            imports |= inner.imports
            is_open |= inner.is_open
    return Names(frozenset(attributes), frozenset(own_globals), frozenset(imports), is_open)


def _has_constant_name(rest: list[dis.Instruction]) -> bool:
    """Says whether a call of `getattr` goes on with one variable, its attributes, and a plain string."""
    variable, *others = [each for each in rest if each.opname != "LOAD_ATTR"]
    constants = len(list(takewhile(lambda each: each.opname == "LOAD_CONST", others)))  # with any default
    if constants == len(others):
        return False
    call = others[constants]
    is_whole_call = call.opname in ("PRECALL", "CALL") and call.arg == 1 + constants
    return isinstance(variable.argval, str) and constants > 0 and is_whole_call
