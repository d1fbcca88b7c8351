"""Removes the files that a local worker made in /dev/shm, which a container would have taken with it.

The system does not say who made a file. So a sidecar notes what its Python code makes, and the keeper notes
each new file that one of the worker's processes holds for writing. A file that any other process still
holds is left alone. Linux only.
"""

import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import psutil

SHM = "/dev/shm/"
NOTES_VARIABLE = "HARNESS_SHM_NOTES"
NOTE_KEPT_S = 5.0  # for a file that is not there, since a note comes before its file
_EVENTS = frozenset({"open", "os.mkdir", "os.rename", "os.truncate", "mmap.__new__"})


class Notes:
    """An empty file for each name, in the worker's scratch folder, so that the notes outlive any kill."""

    def __init__(self, scratch: Path) -> None:
        self._made = scratch / "shm" / "made"
        self._joined = scratch / "shm" / "joined"

    def add_made(self, name: str) -> None:
        _touch(self._made / quote(name, safe=""))

    def add_joined(self, name: str, pid: int) -> None:
        """Notes that a process opened a file which was there already."""
        _touch(self._joined / quote(f"{pid} {name}", safe=""))

    def made(self) -> list[str]:
        return [unquote(note.name) for note in self._made.glob("*")]

    def has_joined(self, name: str, pid: int) -> bool:
        return os.path.exists(self._joined / quote(f"{pid} {name}", safe=""))  # noqa: PTH110

    def drop_outdated(self) -> None:
        """Forgets files that are gone, whose names somebody else may use next."""
        notes = {note: unquote(note.name) for note in self._made.glob("*")}
        notes |= {note: unquote(note.name).partition(" ")[2] for note in self._joined.glob("*")}
        for note, name in notes.items():
            with suppress(OSError):
                if not os.path.lexists(SHM + name) and note.stat().st_mtime < time.time() - NOTE_KEPT_S:
                    note.unlink()


class Watch:
    """Notes for the keeper what the work's processes hold. It is made before the work starts."""

    def __init__(self, scratch: Path) -> None:
        self._notes = Notes(scratch)
        self._before = _inodes()

    def look(self, processes: Iterable[psutil.Process]) -> None:
        """Notes the new files that these processes hold for writing."""
        self._notes.drop_outdated()
        made = self._notes.made()
        new = {inode: name for inode, name in _inodes().items() if inode not in self._before}
        unclaimed = {inode: name for inode, name in new.items() if name not in made}
        if not unclaimed:
            return
        for process in processes:
            for inode, is_writable in _held_by(process.pid):
                name = unclaimed.get(inode)
                if name and is_writable and not self._notes.has_joined(name, process.pid):
                    self._notes.add_made(name)


def note_own_files() -> None:
    """Has this process note each file that its Python code makes, if its keeper has asked for that."""
    if NOTES_VARIABLE not in os.environ:
        return
    notes = Notes(Path(os.environ[NOTES_VARIABLE]))
    before = _inodes()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        with suppress(OSError, TypeError, ValueError):
            path = _path_of(arguments[1] if event == "os.rename" else arguments[0])
            if not path.startswith(SHM):
                return
            name = path.removeprefix(SHM)
            if os.path.lexists(path):
                # `SharedMemory` opens its file unseen, and only its maker gives it a size.
                is_made = event == "os.truncate" and _is_new_and_empty(path, before)
            else:
                is_made = event != "open" or bool(arguments[2] & os.O_CREAT)
            if is_made:
                notes.add_made(name)
            elif os.path.lexists(path):
                notes.add_joined(name, os.getpid())

    sys.addaudithook(note)


def remove(scratch: Path) -> None:
    """Removes the noted files of a worker that has ended. A folder goes only if it is then empty."""
    paths = [Path(SHM, name) for name in Notes(scratch).made() if os.path.lexists(SHM + name)]
    if not paths:
        return
    held = {inode for pid in psutil.pids() for inode, _ in _held_by(pid)}
    for path in sorted(paths, reverse=True):
        with suppress(OSError):
            found = path.lstat()
            if found.st_uid != os.getuid() or found.st_ino in held:
                continue
            if stat.S_ISDIR(found.st_mode):
                path.rmdir()
            else:
                path.unlink()


def _inodes() -> dict[int, str]:
    """Returns the names at the top of /dev/shm."""
    with suppress(OSError), os.scandir(SHM) as entries:
        return {entry.inode(): entry.name for entry in entries}
    return {}


def _held_by(pid: int) -> Iterator[tuple[int, bool]]:
    """Yields the inode of each file in /dev/shm that a process maps or has open, and if it may write it."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
            if f" {SHM}" in line:
                _, access, _, _, inode, *_ = line.split()
                yield int(inode), access.startswith("rw") and access.endswith("s")
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if str(link.readlink()).startswith(SHM):
                    yield link.stat().st_ino, bool(link.lstat().st_mode & stat.S_IWUSR)


def _path_of(file: Any) -> str:
    """Returns the path that an audit event names, by itself or by a descriptor."""
    if isinstance(file, int):
        return str(Path(f"/proc/self/fd/{file}").readlink())
    return os.path.normpath(os.fsdecode(file))


def _is_new_and_empty(path: str, before: dict[int, str]) -> bool:
    found = Path(path).stat()
    return not found.st_size and found.st_ino not in before


def _touch(path: Path) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
