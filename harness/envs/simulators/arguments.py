"""What the simulators' presets do alike with their arguments: packages, files, names and reward functions."""

import difflib
import importlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.config import spelling
from harness.envs.code import find
from harness.errors import CannotMakeEnv, Refused

NEAREST = 5  # how many names a refusal offers


def package(module: str, extra: str) -> ModuleType:
    """Imports a simulator's module. Without it, the refusal names the harness's `extra` that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CannotMakeEnv(
            f"env={extra} needs the module {error.name}. In Docker, keep the preset's packages in env.pip. "
            f"Without Docker, run this in the harness's folder: pip install -e '.[{extra}]'"
        ) from error


def file(key: str, given: object, examples: Mapping[str, Path] | None = None) -> Path:
    """Returns the absolute path that the argument `key` names: the user's own, or else one of `examples`.

    The preset lists `key` in env.files, so that the host has brought the user's file within reach.
    """
    if not isinstance(given, str | Path) or not given:
        raise CannotMakeEnv(f"env.kwargs.{key} must be a file's path, and is {given!r:.200}.")
    path = Path(given).expanduser()
    if path.exists():
        return path.absolute()
    examples = examples or {}
    name = spelling.as_listed(str(given), examples)
    if name in examples:
        return examples[name]
    message = f"env.kwargs.{key} names {given}, and there is no such file."
    if examples:
        message += f" The nearest examples are: {_listed(nearest(path.name, examples))}."
    raise CannotMakeEnv(message)


def known_name(key: str, given: str, known: Collection[str], what: str) -> str:
    """Returns a name of the argument `key` as the simulator spells it, or refuses it with the nearest ones.

    `what` completes "which is no ...", as in "output of the FMU".
    """
    name = spelling.as_listed(given, known)
    if name in known:
        return name
    advice = f"The nearest are: {_listed(nearest(given, known))}." if known else "There are none."
    raise CannotMakeEnv(f"env.kwargs.{key} names {given!r}, which is no {what}. {advice}")


def nearest(given: str, known: Collection[str]) -> list[str]:
    """Returns the few known names that are most like `given`, the nearest first. Letter case is ignored."""
    spelled = {name.casefold(): name for name in sorted(known)}
    close = difflib.get_close_matches(given.casefold(), spelled, NEAREST, cutoff=0)
    return [spelled[name] for name in close]


def function(key: str, given: object) -> Callable[..., Any]:
    """Returns the function that the argument `key` is, or names as `module:function`."""
    try:
        found = find(f"env.kwargs.{key}", given) if isinstance(given, str) else given
    except Refused as refusal:
        raise CannotMakeEnv(str(refusal)) from refusal
    if not callable(found):
        raise CannotMakeEnv(
            f"env.kwargs.{key} must name a function, as module:function, and is {given!r:.200}."
        )
    return found


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
