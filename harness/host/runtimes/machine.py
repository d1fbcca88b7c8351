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
    limits = list(cpu_quotas())
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    else:
        limits.append(psutil.cpu_count() or 1)
    slurm_job = allocation.current()
    if slurm_job and slurm_job.cpus:
        limits.append(slurm_job.cpus)
    return min(limits)


def cgroup_headrooms(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator[int]:
    """Yields the bytes that are left under each memory limit above this process."""
    for cgroup in Cgroup.limited(membership, root):
        with suppress(OSError, KeyError):
            yield max(0, (cgroup.limit_bytes() or 0) - cgroup.read().used_bytes)


def cpu_quotas(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator[int]:
    """Yields each CPU quota above this process, in whole CPUs, rounded up."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            top = root
            names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top = root / "cpu"
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for level in (Path(path), *Path(path).parents):
            folder = top / level.relative_to("/")
            with suppress(OSError, ValueError):  # Where there is no quota, cgroup v2 says "max" and v1 -1.
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
