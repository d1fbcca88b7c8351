"""A run's folder that a kill left before its run.json. All in it is a copy, so it can be made again."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.errors import Refused
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.util import durable


@contextmanager
def marked(folder: RunFolder, command: Sequence[str]) -> Iterator[None]:
    """Marks a new folder as unfinished while it is filled. The lock tells that from a false start."""
    with locks.own(folder):
        durable.write(_mark(folder), shlex.join(command).encode(errors="replace"))
        durable.sync_folder(folder.spare)
        yield
        unmark(folder)


def unmark(folder: RunFolder) -> None:
    """Takes the mark off a folder that has its run.json, and so is never removed."""
    if _mark(folder).exists():
        with durable.writing(folder.spare):
            _mark(folder).unlink()
        durable.sync_folder(folder.spare)


def remove(folder: RunFolder) -> None:
    """Removes the folder if it is a false start. The mark goes last, in case this is killed too."""
    if not _is_one(folder):
        return
    with durable.writing(folder.path):
        for path in folder.path.iterdir():
            if path == folder.spare:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        shutil.rmtree(folder.path)


def explain(folder: RunFolder) -> None:
    """Raises Refused, with the command that makes the run, if the folder is a false start."""
    if _is_one(folder):
        command = _mark(folder).read_text(errors="replace")
        if "run.name=" not in command:
            command += " " + shlex.quote(f"run.name={folder.name}")
        raise Refused(
            f"{folder.path} was cut short while it was being made, and has trained nothing. "
            f"Make it again with: {command}"
        )


def _is_one(folder: RunFolder) -> bool:
    return _mark(folder).exists() and not locks.is_owned(folder) and not folder.exists()


def _mark(folder: RunFolder) -> Path:
    return folder.spare / "unfinished"
