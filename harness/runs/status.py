"""A run's or a sweep's state as it really is. One that says `running` and has no owner is not."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.runs import job_status, locks, record, sweeps
from harness.runs.checkpoints import Checkpoints
from harness.runs.folder import Folder, RunFolder, SweepFolder

ORPHANED = "Its supervisor died. `python -m harness resume` goes on from the last checkpoint."


def status(folder: RunFolder | SweepFolder) -> dict[str, Any]:
    owned = _is_owned(folder)  # Asked first: an owner writes its last state, then leaves.
    found: dict[str, Any] = {"name": folder.name, "path": str(folder.path)}
    found |= _of_run(folder) if isinstance(folder, RunFolder) else _of_sweep(folder)
    if found["state"] == "running" and owned is None:
        found |= {"state": "unknown", "message": "Its lock cannot be tried from this account."}
    elif found["state"] == "running" and not owned:
        found |= {"state": "stopped", "message": ORPHANED}
        if isinstance(folder, RunFolder):
            found |= dict.fromkeys(("steps", "checkpoint_step"), max(Checkpoints(folder).steps(), default=0))
    return found


def status_of_all(root: Path) -> list[dict[str, Any]]:
    found = []
    for folder in folders_in(root):
        try:
            found.append(status(folder))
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
