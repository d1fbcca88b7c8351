"""Resolves env ids: PettingZoo's, and those in another letter case or of a version that is not installed."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import gymnasium

from harness.config import spelling
from harness.errors import CannotMakeEnv

VERSIONED = re.compile(r"(?P<stem>.+[-_]v)(?P<version>\d+)")
PETTINGZOO_PREFIX = "pettingzoo:"
PETTINGZOO_MODULE = re.compile(r"(\w+\.)+\w+_v\d+")


def registered_id(name: str) -> str:
    """Returns a Gymnasium id in the letter case of the registry. Its module must be imported already."""
    module, colon, bare = name.rpartition(":")
    return module + colon + spelling.as_listed(bare, gymnasium.registry)


def newest(name: str, installed: Iterable[str]) -> str | None:
    """Returns the newest installed version of the env that `name` is a version of, if there is one."""
    asked = VERSIONED.fullmatch(name)
    versions = {}
    for each in installed:
        found = VERSIONED.fullmatch(each)
        if asked and found and found["stem"] == asked["stem"]:
            versions[int(found["version"])] = each
    return versions[max(versions)] if versions else None


def refusal(name: str, instead: str) -> CannotMakeEnv:
    """Returns the error for an id whose package is installed, and has another version of the env."""
    return CannotMakeEnv(
        f"The installed package cannot make {name}, and has a different version of that env. "
        f"Set env.id={instead}, or pin a release of the package that has yours in env.pip."
    )


def require_module(name: str) -> None:
    """Raises CannotMakeEnv if the env's module, such as `mpe2.simple_v3`, is there only in other versions."""
    module, colon, attribute = name.partition(":")
    package, _, leaf = module.rpartition(".")
    if not (package and VERSIONED.fullmatch(leaf)):
        return
    folders = getattr(importlib.import_module(package), "__path__", [])
    installed = [each.name for each in pkgutil.iter_modules(folders)]
    instead = newest(leaf, installed)
    if instead and leaf not in installed:
        raise refusal(name, f"{package}.{instead}{colon}{attribute}")


def require_current(name: str, error: Exception) -> None:
    """Raises CannotMakeEnv if `error` comes from a version that Gymnasium has dropped, or never had."""
    module, colon, bare = name.rpartition(":")
    instead = newest(bare, gymnasium.registry)
    # Gymnasium keeps the ids of its old MuJoCo envs, with a function that only raises as their entry point.
    entry_point = getattr(gymnasium.registry.get(bare), "entry_point", None)
    is_dropped = getattr(entry_point, "__module__", None) == "gymnasium.envs"
    is_missing = isinstance(error, gymnasium.error.DeprecatedEnv | gymnasium.error.VersionNotFound)
    if instead and instead != bare and (is_dropped or is_missing):
        raise refusal(name, module + colon + instead) from error


def pettingzoo_factory(name: str) -> Callable[..., Any] | None:
    """Returns the constructor for `pettingzoo:classic/rps-v2`, or for a module such as `mpe2.simple_v3`.

    Where an env has both forms, the parallel one is taken. It returns None for any other id.
    """
    if name.startswith(PETTINGZOO_PREFIX):
        return _registered_with_pettingzoo(name.removeprefix(PETTINGZOO_PREFIX))
    if name in gymnasium.registry:
        return None
    require_module(name)
    if not PETTINGZOO_MODULE.fullmatch(name):
        return None
    module = importlib.import_module(name)
    return getattr(module, "parallel_env", getattr(module, "env", None))


def _registered_with_pettingzoo(name: str) -> Callable[..., Any]:
    zoo = importlib.import_module("pettingzoo")
    for kind in ("parallel", "aec"):
        registry = getattr(zoo, f"{kind}_registry", ())
        listed = spelling.as_listed(name, registry)
        if listed in registry:
            return partial(zoo.make, kind, listed)
    known = list(getattr(zoo, "aec_registry", ()))
    instead = newest(name, known)
    if instead:
        raise refusal(PETTINGZOO_PREFIX + name, PETTINGZOO_PREFIX + instead)
    listing = ", ".join(known) or "none, so name the env's module"
    raise CannotMakeEnv(f"PettingZoo has no id {name}. It has {listing}.")
