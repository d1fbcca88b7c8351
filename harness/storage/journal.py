"""The supervisor's writing: run.json, events.jsonl and run.log. On a full disk it can still say so."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from harness.errors import WriteFailed
from harness.storage.folder import RunFolder
from harness.storage.record import Record
from harness.util import durable
from harness.util.units import KIB, MIB

RESERVE_BYTES = 256 * KIB
LOG_BYTES = 2 * MIB  # for each of two files
MAX_LINE_BYTES = 64 * KIB


class Journal:
    """Writes a run's record, events and log. The first write that fails is kept in `failure`, to stop on."""

    def __init__(self, folder: RunFolder, record: Record) -> None:
        self.record = record
        self.failure: WriteFailed | None = None
        self._folder = folder
        self.log_path = folder.log
        self._log = Log(folder.log)
        self._unwritten_events = b""
        self._attempt(lambda: durable.write(folder.reserve, os.urandom(RESERVE_BYTES)))

    def event(self, kind: str, step: int, **fields: Any) -> None:
        line = json.dumps({"kind": kind, "step": step, "time": round(time.time(), 3), **fields})
        self.log(line)
        self._unwritten_events += line.encode() + b"\n"
        self._attempt(self._append_events)

    def save(self, *, with_spare: bool = True) -> None:
        self._attempt(lambda: self.record.write(self._folder, with_spare=with_spare))

    def log(self, text: str) -> None:
        self._log.write(text)

    def close(self) -> None:
        """Writes the run's last state, even if the disk is full and another program keeps it so."""
        if not self._attempt(lambda: self.record.write(self._folder)):
            self._attempt(
                lambda: durable.replace_from_reserve(
                    self._folder.record, self.record.dump(), self._folder.reserve
                )
            )
        self._attempt(self._append_events)
        self._log.close()

    def _append_events(self) -> None:
        append_lines(self._folder.events, self._unwritten_events)
        self._unwritten_events = b""

    def _attempt(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except WriteFailed as failure:
            self.failure = self.failure or failure
            return False
        return True


class Log(RotatingFileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=LOG_BYTES, backupCount=1, encoding="utf-8", delay=True)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    def write(self, text: str) -> None:
        self.handle(logging.makeLogRecord({"msg": text}))

    def close(self) -> None:
        with suppress(OSError):
            super().close()

    def handleError(self, record: logging.LogRecord) -> None:
        """Drops a line that the disk has no room for."""


def append_lines(path: Path, lines: bytes) -> None:
    """Appends whole lines, after dropping a last line that a kill or a full disk cut short."""
    with durable.writing(path), path.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        start = file.seek(max(0, size - MAX_LINE_BYTES))
        tail = file.read()
        if not tail.endswith(b"\n"):
            file.truncate(start + tail.rfind(b"\n") + 1)
        file.write(lines)


def read_events(folder: RunFolder) -> Iterator[dict[str, Any]]:
    return read_lines(folder.events)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields each line's JSON, and passes over a line that was cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)
