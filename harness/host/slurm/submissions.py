"""Which Slurm job a run is in. A note counts only while Slurm has a job of that id and name."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.host.slurm import allocation, commands
from harness.storage import locks
from harness.storage.folder import Folder, RunFolder, SweepFolder
from harness.util import durable

WAIT_S = 600.0
WHOLE = "run"  # the note of a job that has a whole run or sweep

Queue = Callable[[], dict[str, commands.SlurmJob]]


def owner_of(folder: Folder) -> Folder:
    """Returns the folder that keeps the notes. For a job that is its sweep, as a trial has none at first."""
    sweep = SweepFolder(folder.path.parent)
    return sweep if isinstance(folder, RunFolder) and sweep.exists() else folder


@contextmanager
def held(folder: Folder) -> Iterator[None]:
    """Holds the lock under which jobs are sent, so that none starts before its note, or is sent twice."""
    owner = owner_of(folder)
    with locks.hold(owner.spare / "slurm.lock", WAIT_S, f"Another process is sending {owner.path} to Slurm."):
        yield


def note(folder: Folder, job_id: str, job_name: str) -> None:
    path = _note_of(folder)
    with durable.writing(path):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{job_id} {job_name}")


def forget(folder: Folder) -> None:
    """Removes the note of a run's job, or those of all of a sweep's."""
    for path in list(_notes(folder)):
        with suppress(OSError):
            path.unlink()


def has_notes(folder: Folder) -> bool:
    return any(_notes(folder))


def live(folder: Folder, ask: Queue = commands.queue) -> dict[str, commands.SlurmJob]:
    """Returns the jobs that Slurm still has, by the names of their notes, and without the one that asks.

    Raises Refused if Slurm does not answer.
    """
    noted = {}
    for path in _notes(folder):
        with suppress(FileNotFoundError):
            noted[path.name] = path.read_text(errors="replace").partition(" ")
    if not noted:
        return {}
    queue = ask()
    own = allocation.current()
    found = {}
    for note_name, (job_id, _, job_name) in noted.items():
        is_own = own is not None and own.id == job_id
        if job_id in queue and queue[job_id].name == job_name and not is_own:
            found[note_name] = queue[job_id]
    return found


def describe(job: commands.SlurmJob) -> str:
    if job.state != "PENDING":
        return f"Slurm job {job.id} is {job.state.lower()}."
    if job.reason == "None":
        return f"Slurm job {job.id} is in the queue."
    return f"Slurm job {job.id} is in the queue ({job.reason})."


def _notes(folder: Folder) -> Iterator[Path]:
    if isinstance(folder, RunFolder):
        yield from filter(os.path.exists, [_note_of(folder)])
    else:
        yield from folder.slurm_notes.glob("*")


def _note_of(folder: Folder) -> Path:
    owner = owner_of(folder)
    return owner.slurm_notes / (WHOLE if owner is folder else folder.name)
