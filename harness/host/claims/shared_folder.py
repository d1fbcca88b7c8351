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
LOCK_NAME, LOCK_MODE = "ledger.lock", 0o666
OPEN_TO_ALL = 0o777


def location() -> Path:
    top = Path(os.environ.get("PROGRAMDATA", "") if sys.platform == "win32" else "/var/tmp")
    return Path(os.environ.get("HARNESS_CLAIMS") or top / "harness-claims")


def make() -> Path:
    """The lock comes first: the first release takes it only if it belongs to a sticky folder's owner."""
    folder, is_new = location(), False
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        is_new = True
    with suppress(FileExistsError), (folder / LOCK_NAME).open("xb") as lock:
        _set_mode(lock.fileno(), LOCK_MODE)
    if is_new:
        folder.chmod(OPEN_TO_ALL | stat.S_ISVTX)
    return folder


def make_sticky(folder: Path) -> None:
    """Mends a folder that the first release made, if this user may."""
    found = folder.stat()
    if stat.S_IMODE(found.st_mode) == OPEN_TO_ALL and (folder / LOCK_NAME).lstat().st_uid == found.st_uid:
        with suppress(PermissionError):
            folder.chmod(OPEN_TO_ALL | stat.S_ISVTX)


def is_unguarded(folder: Path) -> bool:
    """Whether one user can remove another's notes."""
    mode = folder.stat().st_mode
    return sys.platform != "win32" and bool(mode & (stat.S_IWGRP | stat.S_IWOTH)) and not mode & stat.S_ISVTX


def open_plain(path: Path, flags: int) -> int:
    descriptor = os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a plain file")
    return descriptor


def read(path: Path) -> dict[str, Any] | None:
    """None if the note is gone, and empty if it cannot be read."""
    try:
        with os.fdopen(open_plain(path, os.O_RDONLY), "rb") as file:
            note = json.loads(file.read(MAX_NOTE_BYTES))
    except FileNotFoundError:
        return None
    except (OSError, RecursionError, ValueError):
        return {}
    return note if isinstance(note, dict) else {}


def write(path: Path, note: dict[str, Any]) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "w") as file:
            _set_mode(descriptor, 0o644)
            json.dump(note, file)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def remove(*paths: Path) -> None:
    """Leaves what is not this user's to remove."""
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _set_mode(descriptor: int, mode: int) -> None:
    if sys.platform != "win32":
        os.fchmod(descriptor, mode)
