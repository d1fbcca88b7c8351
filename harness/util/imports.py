"""Ways to make imports take less time, which is most of what a short command takes."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector, whose searches take a quarter of the time of imports and find little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def deferring(*names: str) -> Iterator[None]:
    """Has an import of these modules run no code. Each runs at the first use of a name that it lacks.

    So a package's modules can be imported without its `__init__.py`.
    """
    finder = _Finder(names)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder(MetaPathFinder):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._names:
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.loader:
            spec.loader = _Deferred(spec.loader)
        return spec


class _Deferred(Loader):
    """Unlike importlib's LazyLoader, it lets a second `import` of the module pass without running it."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = self._loader
        module.__loader__ = self._loader
        vars(module)["__getattr__"] = partial(self._run_for, module)

    def _run_for(self, module: ModuleType, name: str) -> Any:
        if name.startswith("__") and name not in ("__all__", "__version__"):  # `inspect` asks every module.
            raise AttributeError(name)
        del vars(module)["__getattr__"]
        self._loader.exec_module(module)
        return getattr(module, name)
