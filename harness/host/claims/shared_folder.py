"""The folder in which all users of a machine leave notes for each other.

It is sticky, so a note can be removed only by its writer, the folder's owner and root. Anyone can put
anything there, so no link is followed, and only plain files are read.
"""

import json
import os
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_NOTE_BYTES = 2**16
LOCK_NAME = "ledger.lock"
LOCK_MODE = 0o666
FOLDER_MODE = 0o777 | stat.S_ISVTX


def location() -> Path:
    top = Path(os.environ.get("PROGRAMDATA", "") if sys.platform == "win32" else "/var/tmp")
    return Path(os.environ.get("HARNESS_CLAIMS") or top / "harness-claims")


def make() -> Path:
    """Makes the folder and the ledger's lock, where they do not exist yet, and returns the folder."""
    folder = location()
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(FOLDER_MODE)
    with suppress(FileExistsError), (folder / LOCK_NAME).open("xb") as lock:
        _set_mode(lock.fileno(), LOCK_MODE)
    return folder


def is_unguarded(folder: Path) -> bool:
    """Says whether one user can remove another's notes."""
    if sys.platform == "win32":
        return False
    mode = folder.stat().st_mode
    others_can_write = bool(mode & (stat.S_IWGRP | stat.S_IWOTH))
    return others_can_write and not mode & stat.S_ISVTX


def open_plain(path: Path, flags: int) -> int:
    """Returns a descriptor. Raises OSError for a link, a pipe or anything else that is no plain file."""
    descriptor = os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a plain file")
    return descriptor


def read(path: Path) -> dict[str, Any] | None:
    """Returns a note, which is empty if it cannot be read, or None if it is gone."""
    try:
        with os.fdopen(open_plain(path, os.O_RDONLY), "rb") as file:
            note = json.loads(file.read(MAX_NOTE_BYTES))
    except FileNotFoundError:
        return None
    except (OSError, RecursionError, ValueError):
        return {}
    return note if isinstance(note, dict) else {}


def write(path: Path, note: dict[str, Any]) -> None:
    """Replaces a note in one step, and lets every user read it."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "w") as file:
            _set_mode(descriptor, 0o644)
            json.dump(note, file)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def remove(*paths: Path) -> None:
    """Removes those of the files that this user may remove."""
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _set_mode(descriptor: int, mode: int) -> None:
    if sys.platform != "win32":
        os.fchmod(descriptor, mode)
