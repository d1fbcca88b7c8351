"""Makes, checks and steps envs, and brings them back after a restart.

A trainer talks to a pool (`pool.py`). The pool reaches each `EnvHost` (`host.py`) through `transport/`, and a
host holds the envs of one process, each inside the checks of `checks/`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.envs.external import ExternalEnv
    from harness.envs.handoff import EpisodeCutShort

__all__ = ["EpisodeCutShort", "ExternalEnv"]


def __getattr__(name: str) -> Any:
    """Imports the public names at their first use, since the host imports this package and not Gymnasium."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("harness.envs.external"), name)
