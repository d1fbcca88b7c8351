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
    """Returns the GPUs that this process may use. A card that is split with MIG counts as its parts."""
    slurm_job = allocation.current()
    if slurm_job and not slurm_job.has_gpus:
        return []
    cards = _query("index,uuid,memory.total,driver_version,name")
    if not cards:
        return []
    # An old driver knows neither of these, so they are asked for separately.
    capabilities = dict(_query("uuid,compute_cap"))
    mig_parts = _mig_parts()
    found = []
    for index, card_uuid, mebibytes, driver, card_name in cards:
        major_version = int(driver.partition(".")[0])
        capability = _capability(capabilities.get(card_uuid, ""))
        card_bytes = int(mebibytes) * MIB if mebibytes.isdecimal() else 0
        whole = [(card_uuid, card_name, card_bytes)]
        for uuid, name, memory_bytes in mig_parts.get(card_uuid, whole):
            if _is_visible(index, card_uuid, uuid):
                found.append(Gpu(uuid, name, memory_bytes, major_version, capability))
    return found


def _capability(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d+\.\d+", text) else None


def _is_visible(index: str, *uuids: str) -> bool:
    """Says whether CUDA_VISIBLE_DEVICES allows a GPU. It takes indexes, and first characters of UUIDs."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return True
    for name in allowed.replace(" ", "").split(","):
        if name == index:
            return True
        if len(name) > len("GPU-") and any(uuid.startswith(name) for uuid in uuids):
            return True
    return False


def _mig_parts() -> dict[str, list[tuple[str, str, int]]]:
    """Returns the UUID, name and bytes of each part of a split card, by the card's UUID."""
    parts: dict[str, list[tuple[str, str, int]]] = {}
    card_name = ""
    card_uuid = ""
    for line in _ask("-L"):
        card = re.fullmatch(r"GPU \d+: (.*) \(UUID: (\S+)\)", line)
        if card:
            card_name, card_uuid = card.groups()
        part = re.fullmatch(r" *MIG (\S*?(\d+)gb\S*) +Device +\d+: \(UUID: (\S+)\)", line)
        if part:
            profile, gigabytes, uuid = part.groups()
            name = f"{card_name} MIG {profile}"
            parts.setdefault(card_uuid, []).append((uuid, name, int(gigabytes) * 10**9))
    return parts


def _query(fields: str) -> list[list[str]]:
    """Returns these fields of each card. Only the last may have a comma in it."""
    count = len(fields.split(","))
    lines = _ask(f"--query-gpu={fields}", "--format=csv,noheader,nounits")
    rows = [line.split(", ", count - 1) for line in lines]
    return [row for row in rows if len(row) == count]


def _ask(*arguments: str) -> list[str]:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()
