"""Finds libsumo, sumo-rl and its example nets."""

import io
import os
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType

from harness.envs.simulators import arguments


@cache
def libsumo() -> ModuleType:
    """Imports libsumo, with the data of its own package. Another SUMO on the machine decides no result."""
    home = Path(arguments.package("sumo_data", "sumo").__path__[0])
    projections = str(home / "data" / "proj")
    os.environ.update(SUMO_HOME=str(home), PROJ_DATA=projections, PROJ_LIB=projections)
    with redirect_stdout(io.StringIO()):  # It warns of any pyarrow, though it has its own copy of Arrow.
        return arguments.package("libsumo", "sumo")


def sumo_rl() -> ModuleType:
    """Imports sumo-rl, which insists on a SUMO_HOME."""
    libsumo()
    return arguments.package("sumo_rl", "sumo")


@cache
def examples(pattern: str) -> dict[str, Path]:
    """Returns those of sumo-rl's example files that fit a pattern, by their paths below its folder `nets`."""
    nets = Path(sumo_rl().__path__[0]) / "nets"
    return {path.relative_to(nets).as_posix(): path for path in nets.rglob(pattern)}
