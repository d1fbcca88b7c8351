"""A run as a tracker gets it: only the rows that a checkpoint holds, since no restart takes those back.

A script without harness.job has no checkpoints, so its rows go as they come.
"""

import csv
import hashlib
import json
import math
import os
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from harness.config import frozen, keys
from harness.storage import record
from harness.storage.folder import RunFolder

# A tracker keeps a run's settings for good, so it gets none that a resume may change. Nor does it get these.
NOT_SENT = ("run.", "env.code", "env.definitions")


@dataclass(frozen=True)
class Row:
    step: int
    time: float  # of the first checkpoint that had it, and so the same whenever it is sent
    values: dict[str, float]


class Source:
    """Reads a run for a tracker, and gives each row once. To begin again, make a new one."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.record = record.read(folder)
        provenance = self.record.provenance
        config = self.record.without_secrets().config
        known_by = [provenance.created, provenance.begun_anew, config["run"]["root"], config["run"]["name"]]
        self._rewinds = provenance.rewinds
        if self._rewinds:  # No tracker lets go of a point, so a script that begins anew is a new run there.
            known_by.append(self._rewinds)
        self.id = hashlib.sha256(json.dumps(known_by).encode()).hexdigest()[:24]
        self.name = folder.path.relative_to(folder.root).as_posix()
        self.sweep = self.name.rpartition("/")[0] or None
        self.began = datetime.fromisoformat(provenance.begun_anew or provenance.created).timestamp()
        self.settings = {
            key: value
            for key, value in frozen.flatten(config).items()
            if not (keys.resume_may_change(key) or key.startswith(NOT_SENT))
        }
        copy = folder.spare_of(folder.metrics)  # A spreadsheet may have saved over the other.
        self._metrics = _Tail(copy if copy.exists() else folder.metrics)
        self._events = _Tail(folder.events)
        self._checkpoints: list[tuple[int, float]] = []
        self._step = -1
        self._last_steps: dict[str, int] = {}  # of each name, for a script without harness.job

    @property
    def is_outdated(self) -> bool:
        """Says whether the run's script has begun anew since this was made."""
        return self.record.provenance.rewinds != self._rewinds

    @property
    def facts(self) -> dict[str, Any]:
        run = self.record
        names = "steps", "exact", "restarts", "peak_bytes", "weights_sha256"
        found = {name: getattr(run, name) for name in names}
        parents = run.provenance.parents
        if parents:
            found["forked_from"] = f"{Path(parents[-1].path).name}@{parents[-1].step}"
        return found

    def new_rows(self) -> Iterator[Row]:
        """Yields the rows that have not been given yet. Rows of one step come as one."""
        self.record = record.read(self.folder)
        if not self.record.counts_steps:
            yield from self._new_scalars()
            return
        waiting = None
        self._note_checkpoints()
        for step, values in self._new_lines(self.record.checkpoint_step):
            if waiting and waiting.step == step:
                waiting.values.update(values)
            elif step > self._step:
                if waiting:
                    yield waiting
                waiting = Row(step, self._time_of(step), values)
                self._step = step
        if waiting:
            yield waiting

    def _new_scalars(self) -> Iterator[Row]:
        """Yields each name's values past its last step. A slow writer's may go into rows that were read."""
        if self.is_outdated:
            return
        for step, values in self._new_lines(math.inf):
            new = {name: value for name, value in values.items() if step > self._last_steps.get(name, -1)}
            self._last_steps |= dict.fromkeys(new, step)
            if new:
                yield Row(step, time.time(), new)

    def _new_lines(self, last_step: float) -> Iterator[tuple[int, dict[str, float]]]:
        for line in self._metrics.lines():
            with suppress(ValueError):
                step, *cells = line.split(",")
                if int(step) > last_step:
                    return
                names = next(csv.reader([self._metrics.first_line]))[1:]
                yield int(step), {name: float(cell) for name, cell in zip(names, cells, strict=True) if cell}

    def _note_checkpoints(self) -> None:
        for line in self._events.lines():
            with suppress(KeyError, ValueError):
                event = json.loads(line)
                newest = self._checkpoints[-1][0] if self._checkpoints else 0
                if event["kind"] == "checkpoint" and event["step"] > newest and event["time"] >= self.began:
                    self._checkpoints.append((event["step"], event["time"]))

    def _time_of(self, step: int) -> float:
        if not self._checkpoints:
            return self.began
        place = min(bisect_left(self._checkpoints, (step, 0.0)), len(self._checkpoints) - 1)
        return self._checkpoints[place][1]


class _Tail:
    """A growing file's whole lines. It begins again if the file was written anew, as for more columns."""

    def __init__(self, path: Path) -> None:
        self.first_line = ""
        self._path = path
        self._offset = 0
        self._inode = 0

    def lines(self) -> Iterator[str]:
        """Yields the lines that have not been read. A line counts as read once the next is asked for."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            first_line = file.readline().decode(errors="replace").rstrip("\r\n")
            file.seek(max(0, self._offset - 1))
            inode = os.fstat(file.fileno()).st_ino
            if first_line != self.first_line or inode != self._inode or file.read(1) != b"\n":
                self._inode = inode
                self.first_line = first_line
                self._offset = file.seek(0)
            for line in file:
                if line.endswith(b"\n"):
                    yield line.decode(errors="replace").rstrip("\r\n")
                    self._offset += len(line)
