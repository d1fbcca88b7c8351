"""The machine's NVIDIA GPUs, as far as CUDA_VISIBLE_DEVICES lets this process use them."""

import os
import subprocess
from dataclasses import dataclass

from harness.units import MIB


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_bytes: int


def find() -> list[Gpu]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        Gpu(uuid, name, int(mebibytes) * MIB if mebibytes.isdecimal() else 0)
        for index, uuid, mebibytes, name in (line.split(", ", 3) for line in lines.splitlines())
        if allowed is None or {index, uuid} & set(allowed.replace(" ", "").split(","))
    ]
