"""A run's or a sweep's state as it really is. One that says `running` and has no owner is not."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, Refused
from harness.host.slurm import commands, submissions
from harness.host.slurm.commands import SlurmJob
from harness.storage import job_status, latest_return, locks, record, sweeps
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import Folder, RunFolder, SweepFolder, find

ORPHANED = "Its supervisor died. `python -m harness resume` goes on from the last checkpoint."
DROPPED = "Slurm ended some of its jobs. `python -m harness resume` sends them again."


def status(folder: RunFolder | SweepFolder, queue: submissions.Queue = commands.queue) -> dict[str, Any]:
    """Returns what `status --json` prints of a run or a sweep."""
    # Slurm and the lock are asked before the files are read: an owner writes its last state, then leaves.
    sent = {}
    slurm_problem = None
    try:
        sent = submissions.live(folder, queue)
    except Refused as refusal:
        slurm_problem = str(refusal)
    owned = _is_owned(folder)
    found: dict[str, Any] = {"name": folder.name, "path": str(folder.path)}
    found |= _of_run(folder) if isinstance(folder, RunFolder) else _of_sweep(folder)

    if sent:  # Whatever its files say, it goes on while Slurm has a job for it.
        if isinstance(folder, RunFolder) or submissions.WHOLE in sent:
            return _in_one_slurm_job(found, next(iter(sent.values())), is_owned=bool(owned))
        return _in_slurm_arrays(found, sent)
    if owned:
        return found
    if slurm_problem and found["state"] in ("running", "stopped"):
        return found | {"state": "unknown", "message": f"It was sent to Slurm. {slurm_problem}"}
    if found["state"] != "running":
        return found
    if isinstance(folder, SweepFolder) and submissions.has_notes(folder):
        return found | {"state": "stopped", "message": DROPPED}
    if owned is None:
        return found | {"state": "unknown", "message": "Its lock cannot be tried from this account."}
    if isinstance(folder, RunFolder) and found["counts_steps"]:
        saved_step = max(Checkpoints(folder).steps(), default=0)
        found |= {"steps": saved_step, "checkpoint_step": saved_step}
    return found | {"state": "stopped", "message": ORPHANED}


def status_of_all(root: Path) -> list[dict[str, Any]]:
    found = []
    queue = cache(commands.queue)  # Slurm is asked only once.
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
    """Returns the runs and sweeps at these paths. A root stands for all that it holds."""
    found: list[RunFolder | SweepFolder] = []
    for path in paths:
        try:
            found.append(find(path))
        except Refused:
            inside = folders_in(Path(path).expanduser())
            if not inside:
                raise
            found += inside
    return list(dict.fromkeys(found))


def runs_of(targets: Iterable[RunFolder | SweepFolder]) -> dict[RunFolder, str]:
    """Returns each run with its name, which for a job begins with its sweep's."""
    found: dict[RunFolder, str] = {}
    for target in targets:
        if isinstance(target, RunFolder):
            found.setdefault(target, target.name)
        else:
            jobs = (target.job(entry.number) for entry in sweeps.entries(target))
            found |= {job: f"{target.name}/{job.name}" for job in jobs if job.exists()}
    return found


def _in_one_slurm_job(found: dict[str, Any], job: SlurmJob, *, is_owned: bool) -> dict[str, Any]:
    """Returns the status of a run, or of a whole sweep, that is in this job."""
    is_over = found["state"] == "done" or (found["state"] == "failed" and job.state == "COMPLETING")
    if is_over:
        return found
    state = "running" if is_owned or job.state == "RUNNING" else "queued"
    return found | {"state": state, "message": submissions.describe(job), "slurm_job": job.id}


def _in_slurm_arrays(found: dict[str, Any], sent: dict[str, SlurmJob]) -> dict[str, Any]:
    """Returns the status of a sweep whose jobs are Slurm jobs of their own, by their folders' names."""
    known = {row["job"]: row for row in found["jobs"]}
    for name, job in sent.items():
        row = known.setdefault(name, asdict(job_status.JobStatus(name, [], "waiting")))
        if row["state"] in ("stopped", "waiting"):
            row["state"] = "waiting" if job.state == "RUNNING" else "queued"
            row["cause"] = submissions.describe(job)
    rows = sorted(known.values(), key=lambda row: int(row["job"]))
    if all(row["state"] in ("done", "pruned", "failed") for row in rows) and found["state"] != "running":
        return found
    in_order = [sent[name] for name in sorted(sent, key=int)]
    pending = [job for job in in_order if job.state == "PENDING"]
    first = pending[0] if pending else in_order[0]
    state = "running" if any(job.state == "RUNNING" for job in in_order) else "queued"
    return found | {"state": state, "message": submissions.describe(first), "jobs": rows}


def _of_run(folder: RunFolder) -> dict[str, Any]:
    run = record.read(folder)
    own = run.model_dump(mode="json", exclude={"plan", "provenance", "config", "starts"})
    score = latest_return.offline_score(folder, run)
    if score:
        own["evaluation"] = score
    return {
        "kind": "run",
        "total_steps": run.config["train"]["steps"],
        "counts_steps": run.counts_steps,
        **own,
    }


def _of_sweep(folder: SweepFolder) -> dict[str, Any]:
    own = sweeps.read(folder).model_dump(mode="json", include={"kind", "state", "message", "allotment"})
    return own | {"jobs": [asdict(job) for job in job_status.of_sweep(folder)]}


def _is_owned(folder: Folder) -> bool | None:
    try:
        return locks.is_owned(folder)
    except OSError:
        return None  # Someone else's, whose lock cannot be tried.
