"""Finds SUMO's program, sumo-rl and its example nets."""

import os
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from harness.envs.simulators import arguments


@cache
def home() -> Path:
    """Returns the SUMO_HOME of the package eclipse-sumo. Another SUMO on the machine decides no result."""
    arguments.package("sumo", "sumo")
    # The module that was just imported may be a sumo.py of the user's own.
    return Path(str(metadata.distribution("eclipse-sumo").locate_file("sumo")))


def sumo_rl() -> ModuleType:
    """Imports sumo-rl, which insists on a SUMO_HOME."""
    os.environ.setdefault("SUMO_HOME", str(home()))
    return arguments.package("sumo_rl", "sumo")


@cache
def examples(pattern: str) -> dict[str, Path]:
    """Returns those of sumo-rl's example files that fit a pattern, by their paths below its folder `nets`."""
    nets = Path(sumo_rl().__path__[0]) / "nets"
    return {path.relative_to(nets).as_posix(): path for path in nets.rglob(pattern)}
