"""The software and hardware that a result depends on."""

import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.util import assets

# Raise it with any change that makes a config train to other weights, if only by rounding.
ARITHMETIC = "2"
# Later changes that move only some agents' weights. Such an agent adds the change's name when it is made.
ARITHMETIC_CHANGES: set[str] = set()


def setting(
    threads: int, gpus: int = 0, *, convolves: bool = False, only_draws: bool = False
) -> dict[str, str]:
    """Returns what this process runs on. The supervisor compares it from one start of a run to the next."""
    found = {
        "python": platform.python_version(),
        "system": f"{sys.platform} {platform.machine()}",
        "cpu": _cpu_name(),
    }
    torch = sys.modules.get("torch")
    if torch:
        found["cpu_features"] = torch.backends.cpu.get_cpu_capability()
        if gpus:
            found["gpu"] = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    if "numpy" in sys.modules:
        from harness.worker import numerics

        found["numerics"] = numerics.fingerprint(convolves=convolves, only_draws=only_draws)
    found |= {
        "threads": str(threads),
        "harness_arithmetic": " + ".join([ARITHMETIC, *sorted(ARITHMETIC_CHANGES)]),
        "harness_source": assets.source_digest(),
    }
    return found | packages(importlib.metadata.distributions())


def packages(distributions: Iterable[importlib.metadata.Distribution]) -> dict[str, str]:
    """Returns a setting's key and the version of each package. Of two with one name, the later counts."""
    versions = {}
    for each in distributions:  # Parsing their whole descriptions would slow every start.
        text = each.read_text("METADATA") or each.read_text("PKG-INFO") or ""
        name = re.search(r"^Name: *(\S+)", text, re.M)
        version = re.search(r"^Version: *(\S+)", text, re.M)
        if name and version:
            versions[name[1].lower()] = version[1]
    return {f"package {name}": versions[name] for name in sorted(versions) if name != "harness"}


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
