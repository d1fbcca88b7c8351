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
    """`memory_bytes` is for the caps. The supervisor's share is added."""
    launcher = config.launcher
    named = {"partition": launcher.partition, "account": launcher.account}
    return Request(
        name=f"harness-{re.sub(r'[^A-Za-z0-9_.-]', '_', folder.name)}",
        log=folder.slurm_log,
        memory_bytes=memory_bytes + allocation.SUPERVISOR_BYTES,
        cpus=math.ceil(config.cpus) + (config.train.overlap and not config.budget.cpus),
        gpus=config.gpus,
        time_s=launcher.time,
        options=(*(f"--{name}={value}" for name, value in named.items() if value), *launcher.options),
    )


def command(module: str, *arguments: object) -> list[str]:
    """This very harness, on a node that sees the same files."""
    return ["env", f"--chdir={PACKAGE_DIR.parent}", sys.executable, "-m", module, *map(str, arguments)]
