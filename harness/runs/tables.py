"""episodes.csv and metrics.csv, in which each row appears once, however often its stretch was run.

A checkpoint holds a table's length and checksum, and a restore cuts it back to that. Every table has a
second copy, so one that was damaged, or saved over by a spreadsheet, is mended from the other.
"""

import csv
import io
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from harness import durable
from harness.errors import Corrupt, WriteFailed
from harness.runs.folder import RunFolder
from harness.trees import State
from harness.units import MIB

EPISODE_COLUMNS = ("step", "return", "length")


class Table:
    def __init__(self, folder: RunFolder, path: Path) -> None:
        self._shown, self._spare = path, folder.spare_of(path)
        self._pending = io.StringIO()
        self._writer = csv.writer(self._pending, lineterminator="\n")
        self._state: State = {"length": 0, "crc32": 0}

    def begin(self, columns: Sequence[str]) -> None:
        for path in (self._spare, self._shown):
            durable.write(path, b"")
        self.add(columns)
        self.flush()

    def add(self, row: Sequence[object]) -> None:
        self._writer.writerow(row)

    def flush(self) -> None:
        if content := self._pending.getvalue().encode():
            durable.append(self._spare, content)
            with suppress(WriteFailed):  # Windows denies this while a spreadsheet has the file open.
                durable.append(self._shown, content)
            length, crc32 = self._state["length"] + len(content), zlib.crc32(content, self._state["crc32"])
            self._state = {"length": length, "crc32": crc32}
            self._pending.seek(0)
            self._pending.truncate()

    def save(self) -> State:
        self.flush()
        durable.sync_file(self._spare)
        if any(_size(path) != self._state["length"] for path in (self._spare, self._shown)):
            self.load(self._state)
        return self._state

    def load(self, state: State) -> None:
        """Raises Corrupt, and changes nothing, if neither copy begins as `state` says."""
        damaged = self.damaged_copies(state)
        if len(damaged) == 2:
            raise Corrupt(f"{self._shown.name} and its copy are both damaged")
        self._state = state
        for path, other in ((self._spare, self._shown), (self._shown, self._spare)):
            try:
                with durable.writing(path):
                    if path in damaged:
                        shutil.copyfile(other, path)
                    os.truncate(path, state["length"])
                durable.sync_file(path)
            except WriteFailed as failure:
                if path == self._spare or not isinstance(failure.__cause__, PermissionError):
                    raise

    def mend(self) -> None:
        self.load(self.save())

    def damaged_copies(self, state: State) -> list[Path]:
        return [
            path for path in (self._shown, self._spare) if _crc32(path, state["length"]) != state["crc32"]
        ]


def first_difference(ours: Path, theirs: Path, last_step: int) -> int | None:
    """The step of the first row, up to `last_step`, that is not the same in both tables."""
    for our_row, their_row in zip_longest(_rows(ours, last_step), _rows(theirs, last_step)):
        if our_row != their_row:
            return min(int(row[0]) for row in (our_row, their_row) if row)
    return None


def numbers(folder: RunFolder, path: Path) -> Iterator[dict[str, float]]:
    """Each whole row of a table, also of a live run, without its empty cells."""
    for copy in (folder.spare_of(path), path):  # A spreadsheet may have saved over the second.
        with (
            suppress(FileNotFoundError),
            copy.open(encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            for row in csv.DictReader(line for line in file if line.endswith("\n")):
                with suppress(TypeError, ValueError):
                    yield {name: float(cell) for name, cell in row.items() if cell != ""}
            return


def as_text(cell: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _rows(path: Path, last_step: int) -> Iterator[list[str]]:
    with suppress(FileNotFoundError), path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        yield from (
            row for row in csv.reader(file) if row and row[0].isdecimal() and int(row[0]) <= last_step
        )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _crc32(path: Path, length: int) -> int | None:
    if _size(path) < length:
        return None
    crc32 = 0
    with path.open("rb") as file:
        for start in range(0, length, MIB):
            crc32 = zlib.crc32(file.read(min(MIB, length - start)), crc32)
    return crc32
