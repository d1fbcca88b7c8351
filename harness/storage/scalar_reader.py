"""Takes a script's scalars from its event files to the run's tables, in portions of bounded time and size."""

import os
import posixpath
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import IO, NamedTuple

from harness.errors import WriteFailed
from harness.storage import event_files
from harness.storage.folder import RunFolder
from harness.storage.scalar_names import EPISODE_TAGS, RETURN_TAGS
from harness.storage.scalar_tables import ScalarTables
from harness.storage.scalars import Scalars, Series, Source
from harness.storage.script_logs import LogFile
from harness.storage.tables import MAX_COLUMNS

AT_ONCE = 20_000  # records, and values, in one transaction
READING_S = 2.0  # after which a look goes on to write the tables
MOST_TAG_CHARACTERS = 2000
ABOUT_RETURNS = {*RETURN_TAGS, *EPISODE_TAGS.values()}  # These get in when others no longer do.


class Standing(NamedTuple):
    """Where the tables end."""

    step: int = 0
    recent_return: float | None = None
    rewinds: int = 0


class ScalarReader:
    def __init__(self, folder: RunFolder, say: Callable[[str], None]) -> None:
        self.standing = Standing()
        self._folder = folder
        self._say = say
        self._said: set[str] = set()
        self._open: tuple[Scalars, ScalarTables] | None = None
        self._full_at: object = None  # what was so when the last tag was turned away

    def look(self, files: list[LogFile]) -> bool:
        """Reads these files for a bounded time, and writes the tables. Says whether there is more to do."""
        try:
            return self._look(files)
        except (WriteFailed, sqlite3.OperationalError) as error:  # The next look tries again.
            self._say_once(f"The script's scalars cannot be written for now: {error}")
            self.close()
            return False
        except sqlite3.DatabaseError:
            self._say_once(f"{self._folder.scalars.name} is damaged, so the event files are read again.")
            self.close()
            self._folder.scalars.unlink()
            return True

    def close(self) -> None:
        if self._open:
            self._open[0].close()
        self._open = None

    def _look(self, files: list[LogFile]) -> bool:
        if not self._open:
            scalars = Scalars(self._folder.scalars)
            self._open = scalars, ScalarTables(self._folder, scalars)
        scalars, tables = self._open
        give_up = time.monotonic() + READING_S
        in_order = sorted(files, key=lambda file: file.start)
        has_more = any(self._read(scalars, file, give_up) for file in in_order)
        holds_back = tables.update()
        self.standing = Standing(max(0, tables.step or 0), tables.recent_return, scalars.rewinds)
        return has_more or holds_back

    def _read(self, scalars: Scalars, log: LogFile, give_up: float) -> bool:
        """Reads a file to its present end, and says whether the time ran out first."""
        source = scalars.sources.get(log.path)
        if not source or source.head != log.head:
            source = Source(log.path, log.head)
            scalars.sources[log.path] = source
        with suppress(OSError), (self._folder.work / log.path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while self._read_some(scalars, log.start, source, file, size):
                if time.monotonic() > give_up:
                    return True
        if source.position.is_given_up:
            self._say_once(f"{log.path!r} is too damaged to be read any further.")
        return False

    def _read_some(self, scalars: Scalars, start: int, source: Source, file: IO[bytes], size: int) -> bool:
        """Stores the next few values, and says whether it has got any further in the file."""
        folder = posixpath.dirname(source.path)
        offset = source.position.offset
        count = 0
        for values in islice(event_files.read(file, size, source.position), AT_ONCE):
            for tag, step, value in values:
                series = Series(start, folder, tag)
                if series in scalars.series or self._has_room(scalars, series):
                    scalars.add(series, step, value)
            count += len(values)
            if count > AT_ONCE:
                break
        if source.position.offset == offset:
            return False
        scalars.commit(source)
        return True

    def _has_room(self, scalars: Scalars, new: Series) -> bool:
        """Says whether a new series is kept. The limit holds for the run's tags, and for a start's series."""
        most = 2 * MAX_COLUMNS if new.tag in ABOUT_RETURNS else MAX_COLUMNS
        is_known = new.tag in scalars.tags
        situation = (new.start, len(scalars.series), most, is_known)
        if situation == self._full_at or len(new.tag) > MOST_TAG_CHARACTERS:
            return False
        of_this_start = sum(series.start == new.start for series in scalars.series)
        if of_this_start < most and (is_known or len(scalars.tags) < most):
            return True
        self._full_at = situation
        self._say_once(f"metrics.csv takes the script's first {MAX_COLUMNS:,} tags, and it has more.")
        return False

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)
