"""A run's state as it really is. A run that says `running` and has no owner is not."""

from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.runs import locks, record
from harness.runs.checkpoints import Checkpoints
from harness.runs.folder import RunFolder

ORPHANED = "Its supervisor died. `python -m harness resume` goes on from the last checkpoint."


def status(folder: RunFolder) -> dict[str, Any]:
    try:
        owned: bool | None = locks.is_owned(
            folder
        )  # Asked first: an owner writes its last state, then leaves.
    except OSError:
        owned = None  # Someone else's run, whose lock cannot be tried.
    run = record.read(folder)
    found = {"name": folder.name, "path": str(folder.path), "total_steps": run.config["train"]["steps"]}
    found |= run.model_dump(mode="json", exclude={"plan", "provenance", "config", "starts"})
    if run.state == "running" and owned is None:
        found |= {"state": "unknown", "message": "Its lock cannot be tried from this account."}
    elif run.state == "running" and not owned:
        step = max(Checkpoints(folder).steps(), default=0)
        found |= {"state": "stopped", "message": ORPHANED, "steps": step, "checkpoint_step": step}
    return found


def status_of_all(root: Path) -> list[dict[str, Any]]:
    found = []
    for folder in map(RunFolder, sorted(root.resolve().glob("*"))):
        if folder.exists():
            try:
                found.append(status(folder))
            except HarnessError as error:
                found.append(
                    {"name": folder.name, "path": str(folder.path), "state": "unknown", "message": str(error)}
                )
    return found
