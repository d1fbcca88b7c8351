"""The machine's NVIDIA GPUs, as far as CUDA_VISIBLE_DEVICES and a Slurm job let this process use them."""

import os
import re
import subprocess
from dataclasses import dataclass

from harness.host.slurm import allocation
from harness.util.units import MIB


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_bytes: int
    driver: int = 0  # its major version
    capability: float | None = None


def find() -> list[Gpu]:
    """A card that is split with MIG counts as its parts."""
    if (job := allocation.current()) and not job.has_gpus:
        return []
    if not (cards := _query("index,uuid,memory.total,driver_version,name", 5)):
        return []
    capabilities, parts = dict(_query("uuid,compute_cap", 2)), _mig_parts()  # An old driver knows neither.
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = None if allowed is None else list(filter(None, allowed.replace(" ", "").split(",")))
    found = []
    for index, uuid, mebibytes, driver, name in cards:
        capability = float(text) if re.fullmatch(r"\d+\.\d+", text := capabilities.get(uuid, "")) else None
        whole = [(uuid, name, int(mebibytes) * MIB if mebibytes.isdecimal() else 0)]
        for own, own_name, size in parts.get(uuid, whole):
            if names is None or any(_names(each, index, uuid, own) for each in names):
                found.append(Gpu(own, own_name, size, int(driver.partition(".")[0]), capability))
    return found


def _names(given: str, index: str, *uuids: str) -> bool:
    """CUDA takes an index, or the first characters of a UUID."""
    return given == index or (given[4:] != "" and any(uuid.startswith(given) for uuid in uuids))


def _mig_parts() -> dict[str, list[tuple[str, str, int]]]:
    parts: dict[str, list[tuple[str, str, int]]] = {}
    card = name = ""
    for line in _ask("-L"):
        if found := re.fullmatch(r"GPU \d+: (.*) \(UUID: (\S+)\)", line):
            name, card = found.groups()
        elif found := re.fullmatch(r" *MIG (\S*?(\d+)gb\S*) +Device +\d+: \(UUID: (\S+)\)", line):
            parts.setdefault(card, []).append((found[3], f"{name} MIG {found[1]}", int(found[2]) * 10**9))
    return parts


def _query(fields: str, count: int) -> list[list[str]]:
    lines = _ask(f"--query-gpu={fields}", "--format=csv,noheader,nounits")
    return [cells for line in lines if len(cells := line.split(", ", count - 1)) == count]


def _ask(*arguments: str) -> list[str]:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()
