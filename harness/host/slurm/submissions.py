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

Queue = Callable[[], dict[str, commands.Job]]


def owner_of(folder: Folder) -> Folder:
    """A sweep has the notes of its jobs, since a trial has no folder until it starts."""
    sweep = SweepFolder(folder.path.parent)
    return sweep if isinstance(folder, RunFolder) and sweep.exists() else folder


@contextmanager
def held(folder: Folder) -> Iterator[None]:
    """Held while jobs are sent, so that none starts before its note, and none is sent twice."""
    owner = owner_of(folder)
    with locks.hold(owner.spare / "slurm.lock", WAIT_S, f"Another process is sending {owner.path} to Slurm."):
        yield


def note(folder: Folder, job_id: str, job_name: str) -> None:
    with durable.writing(path := _note_of(folder)):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{job_id} {job_name}")


def forget(folder: Folder) -> None:
    """For a run's job, or all of a sweep's, that Slurm no longer has."""
    for path in list(_notes(folder)):
        with suppress(OSError):
            path.unlink()


def has_notes(folder: Folder) -> bool:
    return any(_notes(folder))


def live(folder: Folder, ask: Queue = commands.queue) -> dict[str, commands.Job]:
    """By the names of their notes, and without the job that asks. Raises Refused if Slurm does not answer."""
    noted = {}
    for path in _notes(folder):
        with suppress(FileNotFoundError):
            noted[path.name] = path.read_text(errors="replace").partition(" ")
    queue, own = ask() if noted else {}, allocation.current()
    return {
        run: queue[job_id]
        for run, (job_id, _, name) in noted.items()
        if job_id in queue and queue[job_id].name == name and not (own and own.id == job_id)
    }


def describe(job: commands.Job) -> str:
    if job.state == "PENDING":
        return f"Slurm job {job.id} is in the queue" + (f" ({job.reason})." if job.reason != "None" else ".")
    return f"Slurm job {job.id} is {job.state.lower()}."


def _notes(folder: Folder) -> Iterator[Path]:
    if isinstance(folder, RunFolder):
        yield from filter(os.path.exists, [_note_of(folder)])
    else:
        yield from folder.slurm_notes.glob("*")


def _note_of(folder: Folder) -> Path:
    owner = owner_of(folder)
    return owner.slurm_notes / (WHOLE if owner is folder else folder.name)
