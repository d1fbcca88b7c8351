"""episodes.csv and metrics.csv, in which each row appears once, however often its stretch was run.

A checkpoint holds a table's length and checksum, and a restore cuts it back to that. Every table has a
second copy, so one that was damaged, or saved over by a spreadsheet, is repaired from the other.

A table can gain columns, which are empty in the rows before. A checkpoint's checksum is of the table as it
was, so it is held against the table without them.
"""

import csv
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from harness.errors import Corrupt, WriteFailed
from harness.storage.folder import RunFolder
from harness.util import durable
from harness.util.trees import State
from harness.util.units import MIB

EPISODE_COLUMNS = ("step", "return", "length")
RECENT_EPISODES = 20  # whose mean is a run's recent return
MAX_COLUMNS = 1000  # of metrics.csv
MAX_NAME_CHARACTERS = 200
NEGATIVE = re.compile(r"-\d+\.?\d*(e[-+]?\d+)?")


class Table:
    """One table with its second copy. Rows wait in memory until `flush`."""

    def __init__(self, folder: RunFolder, path: Path) -> None:
        self._shown = path
        self._copy = folder.spare_of(path)
        self._pending = io.StringIO()
        self._writer = csv.writer(self._pending, lineterminator="\n")
        self._state: State = {"length": 0, "crc32": 0}
        self.columns: list[str] = []

    def begin(self, columns: Sequence[str]) -> None:
        for path in (self._copy, self._shown):
            durable.write(path, b"")
        self.columns = list(columns)
        self.add(columns)
        self.flush()

    def widen(self, more: Sequence[str]) -> None:
        self.repair()
        self.columns += more
        length, crc32 = _rewrite(self._copy, _widened(self._copy, self.columns, len(more)))
        self._state = {"length": length, "crc32": crc32}
        self.repair()

    def add(self, row: Sequence[object]) -> None:
        self._writer.writerow(row)

    def add_rows(self, rows: Iterable[Sequence[object]]) -> None:
        self._writer.writerows(rows)

    def flush(self) -> None:
        content = self._pending.getvalue().encode()
        if content:
            durable.append(self._copy, content)
            with suppress(WriteFailed):  # Windows denies this while a spreadsheet has the file open.
                durable.append(self._shown, content)
            length = self._state["length"] + len(content)
            crc32 = zlib.crc32(content, self._state["crc32"])
            self._state = {"length": length, "crc32": crc32}
            self._pending.seek(0)
            self._pending.truncate()

    def save(self) -> State:
        self.flush()
        durable.sync_file(self._copy)
        if any(_size(path) != self._state["length"] for path in (self._copy, self._shown)):
            self.load(self._state | {"columns": len(self.columns)})
        return self._state | {"columns": len(self.columns)}

    def load(self, state: State) -> None:
        """Cuts both copies back to `state`. Raises Corrupt, and changes nothing, if neither begins so."""
        widths = {path: _width_that_matches(path, state) for path in (self._copy, self._shown)}
        good = next((path for path, width in widths.items() if width), None)
        if not good:
            raise Corrupt(f"{self._shown.name} and its copy are both damaged")
        self._state = {name: state[name] for name in ("length", "crc32")}
        self.columns = _header(good)[: widths[good]]
        for path in widths:
            source = path if widths[path] else good
            try:
                with durable.writing(path):
                    pieces = _narrowed(source, len(self.columns), state["length"])
                    if source != path:
                        with path.open("wb") as file:
                            file.writelines(pieces)
                    elif _header(path) != self.columns:
                        _rewrite(path, pieces)
                    os.truncate(path, state["length"])
                durable.sync_file(path)
            except WriteFailed as failure:
                if path == self._copy or not isinstance(failure.__cause__, PermissionError):
                    raise

    def set_aside(self) -> None:
        """Keeps what is left of a table that cannot be repaired."""
        for path in (self._copy, self._shown):
            if _size(path):
                durable.rename(path, self._copy.with_suffix(".bad"))

    def repair_copy(self, state: State) -> None:
        """Replaces a damaged copy by the other, and cuts nothing."""
        damaged = self.damaged_copies(state)
        if len(damaged) == 1:
            good = self._copy if damaged == [self._shown] else self._shown
            durable.replace(damaged[0], good.read_bytes())

    def repair(self) -> None:
        """Checks both copies against all that was added, and repairs one that differs."""
        self.load(self.save())

    def damaged_copies(self, state: State) -> list[Path]:
        return [path for path in (self._shown, self._copy) if not _width_that_matches(path, state)]


def lost(folder: RunFolder, states: State) -> list[str]:
    """Returns the names of a checkpoint's tables of which neither copy is good."""
    return [
        name
        for name, state in states.items()
        if len(Table(folder, folder.path / name).damaged_copies(state)) > 1
    ]


def numbers(folder: RunFolder, path: Path) -> Iterator[dict[str, float]]:
    """Yields each whole row of a table, also of a live run, without its empty cells."""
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
    """Puts an apostrophe before a cell that begins like a formula, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Returns a file for a spreadsheet. A negative number is no formula, and stays a number."""
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerow(map(as_text, columns))
    for row in rows:
        cells = [row.get(name) for name in columns]
        writer.writerow(cell if NEGATIVE.fullmatch(str(cell)) else as_text(cell) for cell in cells)
    return content.getvalue().encode(errors="backslashreplace")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _header(path: Path) -> list[str]:
    with suppress(FileNotFoundError, csv.Error), path.open("rb") as file:
        return next(csv.reader([file.readline(MIB).decode(errors="replace")]), [])
    return []


def _header_line(columns: Sequence[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(columns)
    return line.getvalue().encode()


def _widened(path: Path, columns: Sequence[str], added: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.readline()
        yield _header_line(columns)
        while piece := file.read(MIB):
            yield piece.replace(b"\n", b"," * added + b"\n")


def _narrowed(path: Path, width: int, length: int) -> Iterator[bytes]:
    """Yields the first `length` bytes of the table as it was when it had `width` columns."""
    header = _header(path)
    padding = b"," * (len(header) - width) + b"\n"
    with path.open("rb") as file:
        piece = file.readline(MIB)
        if len(header) > width:
            piece = _header_line(header[:width])
        while piece and length > 0:
            yield piece[:length]
            length -= len(piece)
            piece = (file.read(MIB) + file.readline(MIB)).replace(padding, b"\n")


def _width_that_matches(path: Path, state: State) -> int | None:
    """Returns the number of columns with which the file begins as `state` says, or None."""
    most = len(_header(path))
    # Format 1 did not note that number, so each is tried.
    widths = [state["columns"]] if state["columns"] else range(most, 0, -1)
    for width in widths:
        length = 0
        crc32 = 0
        if width <= most:
            for piece in _narrowed(path, width, state["length"]):
                length += len(piece)
                crc32 = zlib.crc32(piece, crc32)
        if length == state["length"] and crc32 == state["crc32"]:
            return width
    return None


def _rewrite(path: Path, pieces: Iterator[bytes]) -> tuple[int, int]:
    """Replaces the file, and returns its new length and checksum."""
    draft = path.with_suffix(".tmp")
    length = 0
    crc32 = 0
    with durable.writing(path), draft.open("wb") as file:
        for piece in pieces:
            length += file.write(piece)
            crc32 = zlib.crc32(piece, crc32)
    durable.sync_file(draft)
    durable.rename(draft, path)
    return length, crc32
