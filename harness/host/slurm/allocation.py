"""The Slurm job that this process runs in: what it was given, when it ends, and how it goes on."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from harness.errors import Refused
from harness.host.slurm import commands
from harness.util.units import MIB, parse_clock

# Of a job's memory, this much is left to the supervisor, and the rest to the caps.
SUPERVISOR_BYTES = 256 * MIB


@dataclass(frozen=True)
class Allocation:
    id: str
    node: str
    memory_bytes: int | None  # on this node
    cpus: int | None
    has_gpus: bool

    def seconds_left(self) -> float | None:
        """None if it has no limit, or nobody can tell."""
        with suppress(Refused, KeyError, ValueError):
            shown = self._shown()
            if shown["TimeLimit"] == "UNLIMITED":
                return None
            return parse_clock(shown["TimeLimit"]) - parse_clock(shown["RunTime"])
        end = _number("SLURM_JOB_END_TIME")  # From Slurm 23.02. It does not follow a change of the limit.
        return end - time.time() if end else None

    def batch_name(self) -> str | None:
        """None unless it is a batch job."""
        shown = self._shown()
        return shown.get("JobName") if shown.get("BatchFlag", "0") != "0" else None

    def is_requeued(self) -> bool:
        """By Slurm itself, as when it was preempted."""
        return self._shown().get("Restarts", "0") == str(_number("SLURM_RESTART_COUNT") + 1)

    def may_be_requeued(self) -> bool:
        """A batch job may, unless a person has cancelled it."""
        shown = self._shown()
        is_pushed_out = shown.get("PreemptTime", "None") != "None" or shown.get("Reason") == "TimeLimit"
        return shown.get("BatchFlag", "0") != "0" and (shown.get("JobState") == "RUNNING" or is_pushed_out)

    def requeue(self) -> None:
        commands.call("scontrol", "requeue", self.id)

    def _shown(self) -> dict[str, str]:
        first, _, rest = commands.call("scontrol", "show", "job", self.id).partition("\n")
        # The first line has the job's name, which may hold anything. Paths and comments come last.
        return dict(reversed(re.findall(r"(\w+)=(\S*)", rest))) | {"JobName": first.partition("JobName=")[2]}


def current() -> Allocation | None:
    """None also in the shell that `salloc` leaves on a login node."""
    job, node = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURMD_NODENAME")
    if not (job and node):
        return None
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # One task's own id also names the whole array.
        job = f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    cpus = _number("SLURM_CPUS_ON_NODE")
    mebibytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * cpus
    has_gpus = any(map(os.environ.get, ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES")))
    return Allocation(job, node, mebibytes * MIB or None, cpus or None, has_gpus)


def _number(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0
