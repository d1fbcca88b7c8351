"""The memory and CPUs that this process may use, within its container's or its job's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from harness.host.slurm import allocation
from harness.worker.keeper.memory import CGROUP_ROOT, MEMBERSHIP, Cgroup


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *cgroup_headrooms()])


def cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    job = allocation.current()
    return min([allowed, *cpu_quotas(), *([job.cpus] if job and job.cpus else [])])


def cgroup_headrooms(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator[int]:
    """What is left under each memory limit above this process."""
    for cgroup in Cgroup.limited(membership, root):
        with suppress(OSError, KeyError):
            yield max(0, (cgroup.limit_bytes() or 0) - cgroup.read().used_bytes)


def cpu_quotas(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator[int]:
    """In whole CPUs, rounded up."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (Path(path), *Path(path).parents):
            folder = root / ("cpu" if controllers else "") / level.relative_to("/")
            with suppress(OSError, ValueError):  # Where there is no quota, cgroup v2 says "max" and v1 -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)
