"""What every job with an agent starts with. It imports no torch, so the envs can start meanwhile."""

import importlib.metadata
import platform
import sys
from contextlib import suppress
from pathlib import Path

from harness import assets, closed_ray
from harness.config import schema
from harness.config.schema import Config
from harness.envs.banks import Bank, LocalBank, SidecarBank
from harness.envs.code import unpack_code
from harness.runs.folder import RunFolder
from harness.worker.link import Link

# Raise it with any change that makes a config train to other weights, if only by rounding.
ARITHMETIC = "2"


def open_job(link: Link) -> tuple[Config, RunFolder]:
    config = schema.validate(link.job["config"])
    if link.job["code"]:
        unpack_code(Path(link.job["code"]), link.scratch, config.env)
    return config, RunFolder(Path(link.job["folder"]))


def open_banks(config: Config, link: Link) -> list[Bank]:
    """With sidecars, each runner is one: an actor between it and the trainer would only pass messages on."""
    if config.env.sidecar:
        return [SidecarBank(config, link, index) for index in range(config.train.banks)]
    if not config.train.runners:
        return [LocalBank(config, link)]
    closed_ray.start(link.scratch, 1)
    from harness.agents.runners import RunnerBank

    return [RunnerBank(config, link) for _ in range(config.train.runners)]


def close_banks(banks: list[Bank]) -> None:
    """The work is already safe, so an env that fails to close fails nothing."""
    for bank in banks:
        with suppress(Exception):
            bank.close()


def setting(config: Config) -> dict[str, str]:
    """The software and hardware that a result depends on."""
    import torch

    packages = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    return {
        "python": platform.python_version(),
        "system": f"{sys.platform} {platform.machine()}",
        "cpu": _cpu_name(),
        "cpu_features": torch.backends.cpu.get_cpu_capability(),
        **(
            {"gpu": f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"}
            if config.budget.gpus
            else {}
        ),
        "threads": str(config.train.threads),
        "harness_arithmetic": ARITHMETIC,
        "harness_source": assets.source_digest(),
        **{f"package {name}": packages[name] for name in sorted(packages) if name != "harness"},
    }


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
