"""The numbered files of one append-only log."""

import os
from pathlib import Path

from harness import durable
from harness.errors import Corrupt
from harness.units import MIB

# Dirty pages cannot be reclaimed under a memory cap until they are written out.
SYNC_BYTES = 16 * MIB

Span = tuple[int, int]


class Damaged(Corrupt):
    """Some records of a log, from `start` up to `stop`, cannot be read."""

    def __init__(self, message: str, log: str, start: int, stop: int) -> None:
        super().__init__(message)
        self.log, self.start, self.stop = log, start, stop

    def touches(self, spans: dict[str, Span]) -> bool:
        first, end = spans[self.log]
        return first < self.stop and self.start < end


class Segments:
    def __init__(self, folder: Path, log: str, per_segment: int) -> None:
        self.log, self.per_segment = log, per_segment
        self._folder = folder
        self._unsynced: set[int] = set()
        self._unsynced_bytes = 0

    def path(self, segment: int) -> Path:
        return self._folder / f"{self.log}-{segment:06d}.bin"

    def size(self, segment: int) -> int:
        try:
            return self.path(segment).stat().st_size
        except FileNotFoundError:
            return 0

    def on_disk(self) -> list[int]:
        numbers = (path.stem.rpartition("-")[2] for path in self._folder.glob(f"{self.log}-*.bin"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def covering(self, first: int, end: int) -> list[tuple[int, Span]]:
        """Each segment that holds records from `first` up to `end`, with its part of them."""
        per = self.per_segment
        segments = range(first // per, -(-end // per)) if first < end else ()
        return [(n, (max(first, n * per), min(end, (n + 1) * per))) for n in segments]

    def damaged(self, problem: str, start: int, stop: int | None = None) -> Damaged:
        """With no `stop`, the damage runs to the end of the segment."""
        segment = start // self.per_segment
        stop = (segment + 1) * self.per_segment if stop is None else stop
        name = f"{self._folder.name}/{self.path(segment).name}"
        return Damaged(f"{name} {problem} at record {start:,}", self.log, start, stop)

    def append(self, segment: int, content: bytes | memoryview) -> None:
        durable.append(self.path(segment), content)
        self._unsynced.add(segment)
        self._unsynced_bytes += len(content)
        if self._unsynced_bytes >= SYNC_BYTES:
            self.sync()

    def sync(self) -> None:
        for segment in self._unsynced:
            durable.sync_file(self.path(segment))
        self._unsynced, self._unsynced_bytes = set(), 0

    def cut(self, end: int, size: int) -> None:
        """Drops the records from `end` on. The file that `end` falls in keeps `size` bytes."""
        for segment in self.on_disk():
            with durable.writing(self.path(segment)):
                if segment * self.per_segment >= end:
                    self.path(segment).unlink()
                elif segment == end // self.per_segment:
                    os.truncate(self.path(segment), size)

    def release(self, first: int) -> None:
        for segment in self.on_disk():
            if segment < first // self.per_segment:
                self.path(segment).unlink()
