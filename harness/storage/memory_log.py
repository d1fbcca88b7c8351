"""memory.csv: each process's memory over time. A row is written now and then, and sooner when it moves."""

import csv
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from harness.errors import WriteFailed
from harness.storage.folder import RunFolder
from harness.util import durable

MOVED_SHARE_OF_CAP = 0.01
# The gap between rows grows with a process's age, from the least to the most.
LEAST_GAP_S = 1.0
GAP_SHARE_OF_AGE = 0.01
MOST_GAP_S = 60.0


class Sample(NamedTuple):
    time: float
    step: int
    process: str
    started: float  # which tells one process of that name from the next
    used_bytes: int
    cap_bytes: int


class MemoryLog:
    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.memory
        self._last: dict[str, Sample] = {}

    def offer(self, process: str, started: float, step: int, used_bytes: int, cap_bytes: int) -> None:
        new = Sample(round(time.time(), 2), step, process, round(started, 2), used_bytes, cap_bytes)
        if used_bytes and _is_news(new, self._last.get(process)):
            self._last[process] = new
            rows = [new] if self._path.exists() else [Sample._fields, new]
            with suppress(WriteFailed):  # The run's own writes report a full disk.
                durable.append(self._path, "".join(",".join(map(str, row)) + "\n" for row in rows).encode())


def _is_news(new: Sample, last: Sample | None) -> bool:
    if not last or last.started != new.started:
        return True
    age_s = new.time - new.started
    gap_s = new.time - last.time
    has_moved = abs(new.used_bytes - last.used_bytes) > MOVED_SHARE_OF_CAP * new.cap_bytes
    usual_gap_s = min(max(LEAST_GAP_S, GAP_SHARE_OF_AGE * age_s), MOST_GAP_S)
    return gap_s >= (usual_gap_s / 5 if has_moved else usual_gap_s)


def read(folder: RunFolder) -> Iterator[Sample]:
    """Yields the samples, and passes over a row that was cut short."""
    with suppress(FileNotFoundError), folder.memory.open(errors="replace", newline="") as file:
        for row in csv.reader(line for line in file if line.endswith("\n")):
            with suppress(TypeError, ValueError):
                kinds = (float, int, str, float, int, int)
                yield Sample._make(kind(cell) for kind, cell in zip(kinds, row, strict=True))
