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
        """Returns the time until the job's limit, or None if it has no limit or nobody can tell."""
        with suppress(Refused, KeyError, ValueError):
            shown = self._shown()
            if shown["TimeLimit"] == "UNLIMITED":
                return None
            return parse_clock(shown["TimeLimit"]) - parse_clock(shown["RunTime"])
        end = _number("SLURM_JOB_END_TIME")  # From Slurm 23.02. It does not follow a change of the limit.
        return end - time.time() if end else None

    def batch_name(self) -> str | None:
        """Returns the job's name, or None unless it is a batch job."""
        shown = self._shown()
        return shown.get("JobName") if _is_batch_job(shown) else None

    def is_requeued(self) -> bool:
        """Says whether Slurm itself has requeued the job, as when it was preempted."""
        return self._shown().get("Restarts", "0") == str(_number("SLURM_RESTART_COUNT") + 1)

    def may_be_requeued(self) -> bool:
        """Says whether it is a batch job that no person has cancelled."""
        shown = self._shown()
        is_pushed_out = shown.get("PreemptTime", "None") != "None" or shown.get("Reason") == "TimeLimit"
        return _is_batch_job(shown) and (shown.get("JobState") == "RUNNING" or is_pushed_out)

    def requeue(self) -> None:
        commands.call("scontrol", "requeue", self.id)

    def _shown(self) -> dict[str, str]:
        """Returns the fields that `scontrol show job` prints."""
        first, _, rest = commands.call("scontrol", "show", "job", self.id).partition("\n")
        # The first line has the job's name, which may hold anything. So may the paths and comments, which
        # come last, and so a field's first value counts.
        fields = {"JobName": first.partition("JobName=")[2]}
        for name, value in re.findall(r"(\w+)=(\S*)", rest):
            fields.setdefault(name, value)
        return fields


def current() -> Allocation | None:
    """Returns the job that this process runs in. The shell that `salloc` leaves on a login node has none."""
    job_id = os.environ.get("SLURM_JOB_ID")
    node = os.environ.get("SLURMD_NODENAME")
    if not (job_id and node):
        return None
    array_id = os.environ.get("SLURM_ARRAY_JOB_ID")
    if array_id:  # One task's own id also names the whole array.
        job_id = f"{array_id}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    cpus = _number("SLURM_CPUS_ON_NODE")
    mebibytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * cpus
    gpu_variables = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES")
    has_gpus = any(os.environ.get(variable) for variable in gpu_variables)
    return Allocation(job_id, node, mebibytes * MIB or None, cpus or None, has_gpus)


def _is_batch_job(shown: dict[str, str]) -> bool:
    return shown.get("BatchFlag", "0") != "0"


def _number(variable: str) -> int:
    """Returns an environment variable as a number, or 0 if it is none."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
