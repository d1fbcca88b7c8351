"""Names classes and functions, finds them again, and tells where they come from."""

import functools
import sys
from typing import Any


def name_of(definition: Any) -> str:
    module = getattr(definition, "__module__", "numpy")  # A ufunc may have none.
    return f"{module}:{getattr(definition, '__qualname__', definition.__name__)}"


def find_named(name: str) -> Any:
    """Returns what `name_of` named, or None. It imports nothing."""
    module, _, path = name.partition(":")
    found = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@functools.cache
def is_installed(module: str) -> bool:
    """Says whether a module belongs to Python or to a package, and not to the user's own folder."""
    path = getattr(sys.modules.get(module), "__file__", None)
    return not path or "-packages" in path or module.partition(".")[0] in sys.stdlib_module_names
