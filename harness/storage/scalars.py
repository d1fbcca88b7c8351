"""The scalars that a script has written for TensorBoard, in a SQLite file, which keeps them in order of step.

The file also says how far each event file was read. Both change in one transaction, so a kill neither loses a
value nor doubles one.
"""

import math
import sqlite3
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from pathlib import Path

from harness.storage.event_files import Position

SCHEMA = """
CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, head TEXT, offset INT, damaged_bytes INT);
CREATE TABLE IF NOT EXISTS series (id INTEGER PRIMARY KEY, start INT, folder TEXT, tag TEXT);
CREATE TABLE IF NOT EXISTS points (
    step INT, serial INT, series INT, value REAL, PRIMARY KEY (step, serial)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS counts (serial INT, rewinds INT);
INSERT INTO counts SELECT 0, 0 WHERE NOT EXISTS (SELECT * FROM counts);
"""
LOWEST_STEP = -(2**63)


@dataclass
class Source:
    """One event file."""

    path: str  # within the working folder
    head: str
    position: Position = field(default_factory=Position)


@dataclass(frozen=True)
class Series:
    """One tag, as the writers in one folder logged it in one start of the script."""

    start: int
    folder: str
    tag: str


@dataclass
class _Span:
    """The steps at which a tag has values."""

    first: int
    last: int
    widest_gap: int = 0


class Scalars:
    def __init__(self, path: Path) -> None:
        """Opens or makes the file. It and any method raise sqlite3.DatabaseError if that is damaged."""
        self._database = sqlite3.connect(path, check_same_thread=False)
        try:
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._database.executescript(SCHEMA)
            # These count the values that were ever added, and the starts that took back all earlier ones.
            self.serial, self.rewinds = self._database.execute("SELECT * FROM counts").fetchone()
            rows = self._database.execute("SELECT * FROM series")
            self.series = {Series(*values): number for number, *values in rows}
            rows = self._database.execute("SELECT * FROM files")
            self.sources = {name: Source(name, head, Position(*rest)) for name, head, *rest in rows}
        except BaseException:
            self.close()
            raise
        self.tags = {series.tag for series in self.series}
        self.changed_from: int | None = None  # the lowest step whose values have changed
        self._spans: dict[str, _Span] = {}  # of the starts before `_spans_start`
        self._spans_start: int | None = None
        self._pending: list[tuple[int, int, int, float]] = []

    def add(self, series: Series, step: int, value: float) -> None:
        """Adds a value. The first of its series takes back what earlier starts had logged from there on."""
        if series not in self.series:
            self._write_pending()
            self._take_back(series, step)
            added = self._database.execute("INSERT INTO series VALUES (NULL, ?, ?, ?)", astuple(series))
            assert added.lastrowid
            self.series[series] = added.lastrowid
            self.tags.add(series.tag)
        self.serial += 1
        self._pending.append((step, self.serial, self.series[series], value))
        self._changed(step)

    def commit(self, source: Source) -> None:
        """Stores the values that were added, with how far their file has been read."""
        self._write_pending()
        row = (source.path, source.head, *astuple(source.position))
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", row)
        self._database.execute("UPDATE counts SET serial = ?, rewinds = ?", (self.serial, self.rewinds))
        self._database.commit()

    def points(self, from_step: int = LOWEST_STEP) -> Iterator[tuple[int, int, float]]:
        """Yields the step, the number of the series and the value of each point, in order of step."""
        query = "SELECT step, series, value FROM points WHERE step >= ? ORDER BY step, serial"
        for step, series, value in self._database.execute(query, (from_step,)):
            yield step, series, math.nan if value is None else value

    def last_step(self) -> int | None:
        return self._database.execute("SELECT max(step) FROM points").fetchone()[0]

    def close(self) -> None:
        self._database.close()

    def _write_pending(self) -> None:
        self._database.executemany("INSERT INTO points VALUES (?, ?, ?, ?)", self._pending)
        self._pending = []

    def _changed(self, step: int) -> None:
        if self.changed_from is None or step < self.changed_from:
            self.changed_from = step

    def _take_back(self, series: Series, step: int) -> None:
        """Removes the values of earlier starts that this start, by logging a tag at this step, does again.

        A tag that got at least half as far as any other counts the script's steps. So it speaks for all
        tags. Any other may count something else, such as epochs, and speaks only for itself.
        """
        earlier = {each: number for each, number in self.series.items() if each.start < series.start}
        spans = self._spans_before(series.start)
        span = spans.get(series.tag)
        if not (earlier and span):
            return
        furthest = max(each.last for each in spans.values())
        counting = [each for each in spans.values() if each.last >= min(furthest, furthest / 2)]
        if span not in counting:
            earlier = {each: number for each, number in earlier.items() if each.tag == series.tag}
        elif _begins_anew(step, span, counting):
            step = LOWEST_STEP
            self.rewinds += 1
        self._remove(earlier, step)

    def _remove(self, series: dict[Series, int], from_step: int) -> None:
        """Removes the values of these series from a step on, and each series that has none left."""
        numbers = ", ".join(map(str, series.values()))
        query = f"DELETE FROM points WHERE step >= ? AND series IN ({numbers})"
        if not self._database.execute(query, (from_step,)).rowcount:
            return
        self._changed(LOWEST_STEP)
        left = {number for (number,) in self._database.execute("SELECT DISTINCT series FROM points")}
        for each, number in series.items():
            if number not in left:
                self._database.execute("DELETE FROM series WHERE id = ?", (number,))
                del self.series[each]
        self.tags = {each.tag for each in self.series}

    def _spans_before(self, start: int) -> dict[str, _Span]:
        """Returns the span of each tag, as it was before this start took anything back."""
        if self._spans_start != start:
            self._spans_start = start
            self._spans = {}
            tags = {number: each.tag for each, number in self.series.items() if each.start < start}
            for step, number, _ in self.points():
                if number in tags:
                    span = self._spans.setdefault(tags[number], _Span(step, step))
                    span.widest_gap = max(span.widest_gap, step - span.last)
                    span.last = step
        return self._spans


def _begins_anew(step: int, span: _Span, counting: list[_Span]) -> bool:
    """Says whether the earliest tag has come back to its beginning.

    That need not be the same step, since a first episode may end later than it did the last time.
    """
    gaps = [each.widest_gap for each in counting if each.widest_gap]
    is_earliest = span.first == min(each.first for each in counting)
    return is_earliest and step < span.first + min(gaps, default=1)
