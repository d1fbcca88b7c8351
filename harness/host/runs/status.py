"""A run's or a sweep's state as it really is. One that says `running` and has no owner is not."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, Refused
from harness.host.runs import job_status
from harness.host.slurm import commands, submissions
from harness.host.slurm.commands import Job
from harness.storage import locks, record, sweeps
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import Folder, RunFolder, SweepFolder, find

ORPHANED = "Its supervisor died. `python -m harness resume` goes on from the last checkpoint."
DROPPED = "Slurm ended some of its jobs. `python -m harness resume` sends them again."


def status(folder: RunFolder | SweepFolder, queue: submissions.Queue = commands.queue) -> dict[str, Any]:
    # Asked first: an owner writes its last state, then leaves.
    try:
        sent, silence = submissions.live(folder, queue), None
    except Refused as refusal:
        sent, silence = {}, str(refusal)
    owned = _is_owned(folder)
    found: dict[str, Any] = {"name": folder.name, "path": str(folder.path)}
    found |= _of_run(folder) if isinstance(folder, RunFolder) else _of_sweep(folder)
    if sent:
        return _in_slurm(found, sent, is_owned=bool(owned))
    if silence and not owned and found["state"] in ("running", "stopped"):
        found |= {"state": "unknown", "message": f"It was sent to Slurm. {silence}"}
    elif (
        found["kind"] != "run" and found["state"] == "running" and not owned and submissions.has_notes(folder)
    ):
        found |= {"state": "stopped", "message": DROPPED}
    elif found["state"] == "running" and owned is None:
        found |= {"state": "unknown", "message": "Its lock cannot be tried from this account."}
    elif found["state"] == "running" and not owned:
        found |= {"state": "stopped", "message": ORPHANED}
        if isinstance(folder, RunFolder):
            found |= dict.fromkeys(("steps", "checkpoint_step"), max(Checkpoints(folder).steps(), default=0))
    return found


def status_of_all(root: Path) -> list[dict[str, Any]]:
    found, queue = [], cache(commands.queue)
    for folder in folders_in(root):
        try:
            found.append(status(folder, queue))
        except HarnessError as error:
            found.append(
                {"name": folder.name, "path": str(folder.path), "state": "unknown", "message": str(error)}
            )
    return found


def folders_in(root: Path) -> list[RunFolder | SweepFolder]:
    found: list[RunFolder | SweepFolder] = []
    for path in sorted(root.resolve().glob("*")):
        found += [folder for folder in (RunFolder(path), SweepFolder(path)) if folder.exists()]
    return found


def named(paths: Iterable[str | Path]) -> list[RunFolder | SweepFolder]:
    """The runs and sweeps at these paths. A root stands for all that it holds."""
    found: list[RunFolder | SweepFolder] = []
    for path in paths:
        try:
            found.append(find(path))
        except Refused:
            if not (inside := folders_in(Path(path).expanduser())):
                raise
            found += inside
    return list(dict.fromkeys(found))


def runs_of(targets: Iterable[RunFolder | SweepFolder]) -> dict[RunFolder, str]:
    """Each run with its name, which for a job begins with its sweep's."""
    found: dict[RunFolder, str] = {}
    for target in targets:
        if isinstance(target, RunFolder):
            found.setdefault(target, target.name)
        else:
            jobs = (target.job(entry.number) for entry in sweeps.entries(target))
            found |= {job: f"{target.name}/{job.name}" for job in jobs if job.exists()}
    return found


def _in_slurm(found: dict[str, Any], sent: dict[str, Job], *, is_owned: bool) -> dict[str, Any]:
    """Whatever its files say, it goes on while Slurm has a job for it."""
    if found["kind"] == "run" or submissions.WHOLE in sent:
        job = next(iter(sent.values()))
        is_over = found["state"] == "done" or (found["state"] == "failed" and job.state == "COMPLETING")
        state = "running" if is_owned or job.state == "RUNNING" else "queued"
        return (
            found
            if is_over
            else found | {"state": state, "message": submissions.describe(job), "slurm_job": job.id}
        )
    known = {each["job"]: each for each in found["jobs"]}
    for name, job in sent.items():
        own = known.setdefault(name, asdict(job_status.JobStatus(name, [], "waiting")))
        if own["state"] in ("stopped", "waiting"):
            own |= {
                "state": "waiting" if job.state == "RUNNING" else "queued",
                "cause": submissions.describe(job),
            }
    jobs = sorted(known.values(), key=lambda each: int(each["job"]))
    if all(each["state"] in ("done", "pruned", "failed") for each in jobs) and found["state"] != "running":
        return found
    is_queued = all(job.state != "RUNNING" for job in sent.values())
    first = min(sent.items(), key=lambda each: (each[1].state != "PENDING", int(each[0])))[1]
    state = "queued" if is_queued else "running"
    return found | {"state": state, "message": submissions.describe(first), "jobs": jobs}


def _of_run(folder: RunFolder) -> dict[str, Any]:
    run = record.read(folder)
    own = run.model_dump(mode="json", exclude={"plan", "provenance", "config", "starts"})
    return {
        "kind": "run",
        "total_steps": run.config["train"]["steps"],
        "counts_steps": run.counts_steps,
        **own,
    }


def _of_sweep(folder: SweepFolder) -> dict[str, Any]:
    own = sweeps.read(folder).model_dump(mode="json", include={"kind", "state", "message", "allotment"})
    return own | {"jobs": list(map(asdict, job_status.of_sweep(folder)))}


def _is_owned(folder: Folder) -> bool | None:
    try:
        return locks.is_owned(folder)
    except OSError:
        return None  # Someone else's, whose lock cannot be tried.
