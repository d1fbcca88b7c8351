"""What a run asks of Slurm."""

import math
import re
import sys

from harness.config.schema import Config
from harness.host.slurm import allocation
from harness.host.slurm.commands import Request
from harness.storage.folder import Folder
from harness.util.assets import PACKAGE_DIR


def request(config: Config, memory_bytes: int, folder: Folder) -> Request:
    """Returns the request for caps of `memory_bytes`, to which the supervisor's share is added."""
    launcher = config.launcher
    cpus = math.ceil(config.cpus)
    if config.train.overlap and not config.budget.cpus:
        cpus += 1  # for the update that runs beside the envs
    options = []
    if launcher.partition:
        options.append(f"--partition={launcher.partition}")
    if launcher.account:
        options.append(f"--account={launcher.account}")
    return Request(
        name=f"harness-{re.sub(r'[^A-Za-z0-9_.-]', '_', folder.name)}",
        log=folder.slurm_log,
        memory_bytes=memory_bytes + allocation.SUPERVISOR_BYTES,
        cpus=cpus,
        gpus=config.gpus,
        time_s=launcher.time,
        options=(*options, *launcher.options),
    )


def command(module: str, *arguments: object) -> list[str]:
    """Returns the command that runs a module of this very harness, on a node that sees the same files."""
    return ["env", f"--chdir={PACKAGE_DIR.parent}", sys.executable, "-m", module, *map(str, arguments)]
