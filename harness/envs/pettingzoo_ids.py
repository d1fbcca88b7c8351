"""The ways to name a PettingZoo env. Where it has both forms, the parallel one is taken."""

import importlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from harness.config import spelling
from harness.envs import versions
from harness.errors import CannotMakeEnv

PREFIX = "pettingzoo:"
MODULE = re.compile(r"(\w+\.)+\w+_v\d+")


def factory_of(name: str) -> Callable[..., Any] | None:
    """For `pettingzoo:classic/rps-v2`, or a module such as `mpe2.simple_v3`. None for any other id."""
    if name.startswith(PREFIX):
        return _registered(name.removeprefix(PREFIX))
    if name in gymnasium.registry:
        return None
    versions.require_module(name)
    if not MODULE.fullmatch(name):
        return None
    module = importlib.import_module(name)
    return getattr(module, "parallel_env", getattr(module, "env", None))


def _registered(name: str) -> Callable[..., Any]:
    zoo = importlib.import_module("pettingzoo")
    for kind in ("parallel", "aec"):
        registry = getattr(zoo, f"{kind}_registry", ())
        listed = spelling.as_listed(name, registry)
        if listed in registry:
            return partial(zoo.make, kind, listed)
    known = list(getattr(zoo, "aec_registry", ()))
    instead = versions.newest(name, known)
    if instead:
        raise versions.refusal(PREFIX + name, PREFIX + instead)
    listing = ", ".join(known) or "none, so name the env's module"
    raise CannotMakeEnv(f"PettingZoo has no id {name}. It has {listing}.")
