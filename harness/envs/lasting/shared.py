"""Watches the state on an env's classes, in its modules' globals, and in their functions.

All copies in a process share it, so no restart can give it back. `trial.py` tries whether it changes an
episode at all.
"""

import json
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from harness.config.schema import Config
from harness.envs.lasting.attributes import is_gymnasiums, is_ignored
from harness.envs.lasting.encoding import SCALARS
from harness.envs.lasting.origins import find_named, is_installed, name_of, package_of
from harness.envs.lasting.watch import Watch

LARGE_NUMBER = 10**9
LONG_LIST = 100_000
MAX_DEPTH = 4  # of the objects in which numbers are exaggerated
TRYING = "harness: trying: "
MATTERS = "harness: changes an episode: "


class SharedState:
    """The shared state of one process. Its names are `module:name` and `module:Class.name`."""

    def __init__(self, layers: Sequence[Any], modules: Sequence[str], ignored: Sequence[str]) -> None:
        self._owners = dict(_owners(layers, modules))
        self._ignored = ignored
        self._changed: set[str] = set()
        self._copies = {prefix: dict(_variables(owner)) for prefix, owner in self._owners.items()}
        self._watches = {
            (prefix, name): Watch(value, ())
            for prefix, values in self._copies.items()
            for name, value in values.items()
            if _is_data(name, value) and type(value) not in SCALARS
        }

    def changed(self, step: int) -> list[str]:
        """Returns the names of all that has changed since this was made."""
        for prefix, owner in self._owners.items():
            first = self._copies[prefix]
            for name, value in _variables(owner).items():
                if first.get(name, ...) is not value and _is_data(name, value):
                    self._changed.add(prefix + name)
        for (prefix, name), watch in list(self._watches.items()):
            if watch.may_have_changed(self._copies[prefix][name], step):
                self._changed.add(prefix + name)
                del self._watches[prefix, name]
        return [name for name in sorted(self._changed) if not is_ignored(shown(name), self._ignored)]


def shown(name: str) -> str:
    return name.replace(":", ".")


def harmless(config: Config, names: Sequence[str]) -> list[str]:
    """Returns those names whose values can be made very large with no change to an episode.

    A counter that only makes a simulator leak, hang or die is such a one, so the trial has its own process.
    """
    if config.env.server:  # A second client would take the server's world from the run's own.
        return []
    start = {"config": config.plain(), "path": sys.path, "names": names}
    command = [sys.executable, "-P", "-m", "harness.envs.lasting.trial"]
    with (
        tempfile.TemporaryFile() as output
    ):  # A pipe would stay open for as long as a child of the env lives.
        with suppress(subprocess.TimeoutExpired):
            limit_s = config.env.start_timeout_s / 2
            subprocess.run(command, input=json.dumps(start).encode(), stdout=output, timeout=limit_s)
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    return [name for name in names if TRYING + name in lines and MATTERS + name not in lines]


def exaggerate(name: str) -> bool:
    """Gives the numbers and lists under that name the values of a very long run. Says whether it has any."""
    module, _, path = name.partition(":")
    inner, _, last = path.rpartition(".")
    owner = find_named(f"{module}:{inner}") if inner else sys.modules.get(module)
    if not hasattr(owner, last):
        return False
    try:
        setattr(owner, last, _exaggerated(getattr(owner, last), depth=0))
    except LookupError:
        return False
    return True


def _exaggerated(value: Any, depth: int) -> Any:
    """Returns the value of a very long run, and changes containers in place.

    It raises LookupError for a value that has nothing to exaggerate.
    """
    if isinstance(value, bool | np.bool_):
        return not value
    if isinstance(value, int | float | np.number):
        return type(value)(LARGE_NUMBER)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value[...] = np.array(LARGE_NUMBER).astype(value.dtype)
        return value
    if isinstance(value, MutableSequence) and value:
        with suppress(LookupError):
            value[0] = _exaggerated(value[0], depth + 1)
        value.extend([value[0]] * LONG_LIST)
        return value
    if depth >= MAX_DEPTH:
        raise LookupError
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    numbers = {}
    for key, entry in entries.items():
        with suppress(LookupError):
            numbers[key] = _exaggerated(entry, depth + 1)
    if not numbers:
        raise LookupError
    entries.update(numbers)
    return value


def _owners(layers: Sequence[Any], given: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yields the layers' modules and the given ones, the user's that those use, and what they define."""
    kinds = [kind for layer in layers for kind in type(layer).__mro__ if not is_gymnasiums(kind)]
    kinds = [kind for kind in kinds if package_of(kind) not in {"harness", *sys.stdlib_module_names}]
    modules = {*given, *(kind.__module__ for kind in kinds)} & sys.modules.keys()
    for module in list(modules):
        for value in vars(sys.modules[module]).values():
            if isinstance(value, types.ModuleType):
                used = value.__name__
            elif isinstance(value, type | types.FunctionType):
                used = value.__module__
            else:
                continue
            if used and not is_installed(used) and not used.startswith("harness"):
                modules.add(used)
    for module in sorted(modules - {"__main__"}):
        yield f"{module}:", sys.modules[module]
        for value in vars(sys.modules[module]).values():
            if isinstance(value, type) and value.__module__ == module:
                yield f"{name_of(value)}.", value
        if not is_installed(module):
            for name, value in vars(sys.modules[module]).items():
                if isinstance(value, types.FunctionType) and value.__module__ == module:
                    yield f"{module}:{name}.", value


def _variables(owner: Any) -> Mapping[str, Any]:
    """Returns what an owner holds. A function also keeps values in its defaults and in its closure."""
    if not isinstance(owner, types.FunctionType):
        return vars(owner)
    found = vars(owner) | (owner.__kwdefaults__ or {})
    arguments = owner.__code__.co_varnames[: owner.__code__.co_argcount]
    found.update(zip(reversed(arguments), reversed(owner.__defaults__ or ()), strict=False))
    for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _is_data(name: str, value: Any) -> bool:
    is_definition = isinstance(value, type | types.ModuleType | types.FunctionType)
    is_descriptor = hasattr(type(value), "__get__")
    return not (name.startswith("__") or is_definition or is_descriptor)
