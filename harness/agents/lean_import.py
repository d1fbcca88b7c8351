"""Imports RLlib without the large packages that it imports and our agents never use.

All of RLlib and Tune is imported as usual. Where one of their modules asks for such a package, it gets a
stand-in, which imports the real thing at its first use. Once anybody has imported the package, each stand-in
for it is replaced. `sys.modules` never holds one, and only Ray's own modules are given any.
"""

import builtins
import importlib
import importlib.util
import logging
import pkgutil
import sys
from contextlib import suppress
from functools import cache, partial
from typing import Any

import wrapt

TRAIN_WORKERS = "ray.train.v2._internal.execution.worker_group"  # They extend a class of ray.data.
DEFERRED = ("ray.data", TRAIN_WORKERS, "pandas", "pyarrow", "scipy", "jax", "flax")

_is_importing = False
_asked_for: dict[str, set[str]] = {package: set() for package in DEFERRED}  # each one's modules


class StandIn:
    """Stands for a module or one of its members. While RLlib is imported, its members are stand-ins too."""

    def __init__(self, package: str, name: str) -> None:
        self._package = package
        self._name = name

    def _real(self) -> Any:
        _import_asked_for(self._package)
        return pkgutil.resolve_name(self._name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # `typing` and `inspect` ask any object.
            raise AttributeError(name)
        if _is_importing and name != "__version__":
            return StandIn(self._package, f"{self._name}.{name}")
        return getattr(self._real(), name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._real()(*arguments, **options)

    def __instancecheck__(self, value: object) -> bool:
        return self._package in sys.modules and isinstance(value, self._real())

    def __subclasscheck__(self, kind: type) -> bool:
        return self._package in sys.modules and issubclass(kind, self._real())

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self._real(),)


def import_rllib() -> None:
    global _is_importing
    logging.getLogger("ray._common.deprecation").addFilter(_is_for_the_user)
    if "ray.rllib" in sys.modules:
        return
    ray = vars(importlib.import_module("ray"))
    ray.setdefault("data", StandIn("ray.data", "ray.data"))  # Ray imports it when this attribute is missed.
    usual = builtins.__import__
    builtins.__import__ = partial(_import, usual)
    _is_importing = True
    try:
        importlib.import_module("ray.rllib.algorithms")
    finally:
        builtins.__import__ = usual
        _is_importing = False
        if type(ray["data"]) is StandIn:
            del ray["data"]
    for package in DEFERRED:
        wrapt.register_post_import_hook(partial(_replace_stand_ins, package), package)


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """Drops the warning that RLlib gives of its own code whenever it makes a module."""
    return "RLModule(config=[RLModuleConfig object])" not in record.getMessage()


def _import(
    usual: Any, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """Does what `usual` does, but gives Ray's modules a stand-in for a deferred package."""
    if level or not (globals or {}).get("__name__", "").startswith("ray."):
        return usual(name, globals, locals, fromlist, level)
    package = next((each for each in DEFERRED if f"{name}.".startswith(f"{each}.")), None)
    if not package or package in sys.modules or not _is_installed(package):
        return usual(name, globals, locals, fromlist, level)
    _asked_for[package].add(name)
    if fromlist:
        return StandIn(package, name)
    return sys.modules["ray"] if package.startswith("ray.") else StandIn(package, package)


@cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package.partition(".")[0]) is not None


def _import_asked_for(package: str) -> None:
    for name in sorted(_asked_for[package]):
        importlib.import_module(name)


def _replace_stand_ins(package: str, _: object) -> None:
    """Puts the real things into Ray's modules, now that the package is imported.

    This runs inside somebody else's import, so a stand-in that fails is left to fail at its use.
    """
    rays_modules = [module for name, module in list(sys.modules.items()) if name.startswith("ray.")]
    for module in rays_modules:
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if type(value) is StandIn and value._package == package:
                with suppress(ImportError, AttributeError):
                    setattr(module, name, value._real())
