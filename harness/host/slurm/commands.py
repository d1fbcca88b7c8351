"""Submitting jobs, finding them in the queue, and ending them."""

import math
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.errors import Refused
from harness.util.units import MIB, parse_clock

TIMEOUT_S = 120
# Every job has this script. What differs is in its arguments, which no shell reads.
SCRIPT = '#!/bin/sh\nexec "$@"\n'
# A job that submits another must not pass its own share on as a request.
_OF_A_JOB = re.compile(r"SLURM_(?!CONF|CLUSTERS$|JWT$).*|SQUEUE_.*|SCANCEL_.*")


@dataclass(frozen=True)
class Request:
    """What a job asks of Slurm."""

    name: str
    log: Path
    memory_bytes: int
    cpus: int
    gpus: int
    time_s: float | None
    options: tuple[str, ...]


@dataclass(frozen=True)
class SlurmJob:
    """A job in Slurm's queue."""

    id: str
    name: str
    state: str  # as Slurm calls it, such as PENDING
    reason: str


def call(*command: str, given: str | None = None) -> str:
    """Returns a Slurm command's output. Raises Refused, with Slurm's own words, if it fails."""
    return _run(command, given).stdout.strip()


def _run(command: Sequence[str], given: str | None) -> "subprocess.CompletedProcess[str]":
    environment = {name: value for name, value in os.environ.items() if not _OF_A_JOB.fullmatch(name)}
    try:
        done = subprocess.run(
            command,
            input=given or "",
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=TIMEOUT_S,
            start_new_session=True,
        )
    except FileNotFoundError as error:
        raise Refused(f"Slurm's {command[0]} is not on this machine's PATH. Use a login node.") from error
    except subprocess.TimeoutExpired as error:
        raise Refused(f"Slurm's {command[0]} gave no answer in {TIMEOUT_S} s.") from error
    if done.returncode:
        raise Refused(f"Slurm says: {' '.join(done.stderr.split()):.600}.")
    return done


def submit(request: Request, command: Sequence[str], *more: str) -> str:
    """Sends a job, with `more` options of sbatch, and returns its id."""
    words = [*_arguments(request), *more, "/dev/stdin", *command]
    return call("sbatch", "--parsable", *words, given=SCRIPT).partition(";")[0]


def check(request: Request) -> None:
    """Raises Refused if Slurm would never run this."""
    try:
        said = _run(["sbatch", "--test-only", *_arguments(request), "/dev/stdin"], SCRIPT).stderr
        partition = re.search(r" in partition (\S+)", said)
        if partition:
            _check_time(request, partition[1])
    except Refused as refusal:
        asked = " ".join([*_resources(request), *request.options])
        raise Refused(f"{refusal} The job asks for: {asked}") from refusal


def queue() -> dict[str, SlurmJob]:
    """Returns this user's jobs that have not ended, by their ids."""
    lines = call("squeue", "--noheader", "--array", "--all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j")
    rows = (line.split("|", 3) for line in lines.splitlines() if line.count("|") >= 3)
    return {job_id: SlurmJob(job_id, name, state, reason) for job_id, state, reason, name in rows}


def cancel(job_ids: Sequence[str], *, only_pending: bool = False) -> None:
    if not job_ids:
        return
    options = ["--quiet"]
    if only_pending:
        options.append("--state=PENDING")
    call("scancel", *options, *job_ids)


@cache
def settings() -> dict[str, str]:
    """Returns the cluster's configuration."""
    return dict(re.findall(r"^(\w+) *= *(.*)", call("scontrol", "show", "config"), re.M))


def enforces_memory() -> bool:
    return "cgroup" in settings().get("TaskPlugin", "") and settings().get("ConstrainRAMSpace") == "yes"


def _check_time(request: Request, partition: str) -> None:
    """Refuses a job that is too long for its partition. By default Slurm takes it, and never starts it."""
    may_exceed = any(
        re.match(r"--(qos|reservation|time-min)|--partition=.*,", each) for each in request.options
    )
    if request.time_s and not may_exceed:
        limit = re.search(r"MaxTime=(\d\S*)", call("scontrol", "show", "partition", partition))
        if limit and request.time_s > parse_clock(limit[1]):
            raise Refused(
                f"A job in partition {partition} may take {limit[1]} at most. Lower launcher.time, or name "
                "a --qos in launcher.options that allows more."
            )


def _arguments(request: Request) -> list[str]:
    log = str(request.log)
    # Slurm replaces %j and its like in a path, unless that has a backslash.
    log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    own = [f"--job-name={request.name}", f"--output={log}", "--open-mode=append", "--requeue", "--chdir=/"]
    return [*own, "--export=ALL", "--nodes=1", "--ntasks=1", *_resources(request), *request.options]


def _resources(request: Request) -> list[str]:
    words = [f"--mem={math.ceil(request.memory_bytes / MIB)}M", f"--cpus-per-task={request.cpus}"]
    if request.gpus:
        words.append(f"--gres=gpu:{request.gpus}")
    if request.time_s:
        words.append(f"--time={math.ceil(request.time_s / 60)}")
    return words
