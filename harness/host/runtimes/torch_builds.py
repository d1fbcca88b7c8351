"""The builds of torch, and which suits a machine. The set-up script needs this before any package."""

import os
import re
import subprocess
import sys
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException

CPU = "cpu"
LOCKED = "cuda13"
UV_CPU = "--torch-backend=cpu"
INDEX_WAIT_S = 5
_TORCH_OR_CUDA = re.compile(r"^(?:torch|triton|nvidia-\S+|cuda-\S+)==.*\n(?: .*\n)*", re.M)


@dataclass(frozen=True)
class CudaBuild:
    name: str
    torch: str | None  # the last version that PyPI has for this CUDA, unless it is the lock's
    least_driver: int
    least_capability: float
    most_capability: float = 99

    @property
    def lock(self) -> str:
        return f"torch-{self.name}.lock" if self.torch else "requirements.lock"

    def objection(self, driver: int, capability: float | None) -> str | None:
        """Returns what this build needs and that driver or card lacks, or None if they will do."""
        if driver < self.least_driver:
            return f"driver {self.least_driver} or later, and this one is {driver}"
        if capability and capability < self.least_capability:
            return f"compute capability {self.least_capability} or more, and this card has {capability}"
        if capability and capability > self.most_capability:
            return f"compute capability {self.most_capability} or less, and this card has {capability}"
        return None


# The newest first.
CUDA = {
    build.name: build
    for build in (
        CudaBuild(LOCKED, None, 580, 7.5),
        CudaBuild("cuda12.8", "2.10.0", 525, 7.0),
        CudaBuild("cuda12.6", "2.7.1", 525, 5.0, 9.0),
    )
}


def suited(driver: int, capabilities: Sequence[float | None]) -> str | None:
    """Returns the newest build that this driver runs on all of these cards."""
    for build in CUDA.values():
        if not any(build.objection(driver, capability) for capability in capabilities):
            return build.name
    return None


def split(lock: str) -> tuple[str, str]:
    """Returns a lock without torch and its CUDA packages, and the lines of those."""
    return _TORCH_OR_CUDA.sub("", lock), "".join(_TORCH_OR_CUDA.findall(lock))


def mirror() -> str | None:
    """Returns the user's mirror of PyTorch's own index. With none, uv knows where that is."""
    return os.environ.get("HARNESS_TORCH_INDEX", "").rstrip("/") or None


def cpu_arguments(lock: str, index: str | None) -> list[str]:
    """Returns uv's arguments for the CPU build: where it is, and its version.

    It has the lock's version and is another file, so no hash of the lock covers it.
    """
    return [f"--default-index={index}" if index else UV_CPU, *re.findall(r"^torch==\S+", lock, re.M)]


def has_torch(index: str | None, python: str = sys.executable) -> bool:
    """Says whether the CPU build can be had from that index, or with None from PyTorch's own.

    PyTorch's own is asked through that Python's uv, and counts as out of reach without one.
    """
    if not index:
        command = [python, "-m", "uv", "pip", "compile", "--no-deps", UV_CPU, "-"]
        brief = os.environ | {"UV_HTTP_TIMEOUT": str(INDEX_WAIT_S), "UV_HTTP_RETRIES": "0"}
        return not subprocess.run(command, input=b"torch", env=brief, capture_output=True).returncode
    with (
        suppress(OSError, HTTPException),
        urllib.request.urlopen(f"{index}/torch/", timeout=INDEX_WAIT_S) as page,
    ):
        return b"torch-" in page.read(2**20)
    return False
