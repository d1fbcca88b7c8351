"""Finds the TensorBoard event files in a script's working folder, and knows which start wrote each."""

import json
import os
import stat
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from harness.storage.folder import RunFolder
from harness.util import durable

MOST_FILES = 10_000
HEAD_BYTES = 24  # A file's first bytes hold a time, and so tell it from a later file of the same name.


class LogFile(NamedTuple):
    path: str  # within work/
    head: str
    start: int  # A later start of the script has a higher number.


class ScriptLogs:
    def __init__(self, folder: RunFolder) -> None:
        """Notes that the script starts now, so that all files that are there belong to earlier starts."""
        self._work = folder.work
        with zipfile.ZipFile(folder.code) as archive:
            self._of_other_runs = set(archive.namelist())
        self._start = 0
        self._earlier: dict[str, LogFile] = {}
        with suppress(KeyError, OSError, TypeError, ValueError):
            stored = json.loads(folder.script_starts.read_bytes())
            self._start = int(stored["start"])
            self._earlier = {path: LogFile(path, head, int(start)) for path, head, start in stored["files"]}
        self._earlier = {file.path: file for file in self.find()}
        self._start = max(self._start + 1, time.time_ns())  # The clock serves if the notes were lost.
        notes = {"start": self._start, "files": list(self._earlier.values())}
        durable.replace(folder.script_starts, json.dumps(notes).encode())

    def find(self) -> list[LogFile]:
        """Returns each event file that has begun, but for those that came with the run's code."""
        found = []
        for path in islice(self._paths(), MOST_FILES):
            head = _head(self._work / path)
            known = self._earlier.get(path)
            if known and known.head == head:
                found.append(known)
            elif head:
                found.append(LogFile(path, head, self._start))
        return found

    def _paths(self) -> Iterator[str]:
        for folder, inner, names in os.walk(self._work):  # It follows no link, such as one to env.data.
            inner.sort()
            for name in sorted(name for name in names if ".tfevents." in name):
                path = Path(folder, name).relative_to(self._work).as_posix()
                if path.isprintable() and path not in self._of_other_runs:
                    yield path


def _head(path: Path) -> str | None:
    """Returns the first bytes of a regular file in hex, or None if it has too few so far."""
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
            return head.hex() if len(head) == HEAD_BYTES else None
    return None
