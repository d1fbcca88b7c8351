"""An append-only log of fixed-size records, each with a check word that is tested at every read.

A row's words, each times its own odd number, add up to a multiple of the row's number. So any change
within one word is caught for certain, as is a zeroed or misplaced row, in one product for a whole batch.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.replay.layout import row_bytes
from harness.replay.reader import map_for_random_reads
from harness.replay.segments import Damaged, Segments
from harness.units import KIB, MIB

TAIL_BYTES = 256 * KIB
ROW_SALT = np.uint64(0x9E3779B97F4A7C15)


class Rows:
    def __init__(self, folder: Path, log: str, dtype: np.dtype, per_segment: int) -> None:
        self.files = Segments(folder, log, per_segment)
        self.count = 0
        self._written = 0
        self._row_bytes = row_bytes(dtype)
        self._dtype = np.dtype({"names": ["record"], "formats": [dtype], "itemsize": self._row_bytes})
        self._factors = _factors(self._row_bytes // 8)
        self._tail = np.zeros((max(1, TAIL_BYTES // self._row_bytes), len(self._factors)), "<u8")
        self._tail_records = self._records(self._tail)
        self._maps: dict[int, np.ndarray] = {}

    def append(self, record: tuple[Any, ...]) -> None:
        self._tail_records[self.count - self._written] = record
        self.count += 1
        if self.count - self._written == len(self._tail) or self.count % self.files.per_segment == 0:
            self.flush()

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """The records with these numbers, in the same shape."""
        order = numbers.ravel().argsort()
        rising = numbers.take(order)
        words = np.empty((len(rising), len(self._factors)), "<u8")
        if on_disk := int(rising.searchsorted(self._written)):
            self._read_disk(rising[:on_disk], words[:on_disk])
        if on_disk < len(rising):
            self._tail.take(rising[on_disk:] - self._written, 0, words[on_disk:])
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return self._records(words.take(places, 0)).reshape(numbers.shape)

    def one(self, number: int) -> np.void:
        return self.read(np.array([number]))[0]

    def flush(self) -> None:
        if self.count == self._written:
            return
        segment = self._written // self.files.per_segment
        self.check_sizes(segment * self.files.per_segment)
        words = self._tail[: self.count - self._written]
        words[:, -1] = _salts(np.arange(self._written, self.count)) - words[:, :-1] @ self._factors[:-1]
        self.files.append(segment, words.tobytes())
        self._written = self.count
        self._maps.pop(segment, None)

    def reopen(self, count: int) -> None:
        self.count = self._written = count

    def cut(self) -> None:
        """Drops what a dead writer added after the point that this log was reopened at."""
        self.close()
        self.files.cut(self.count, self.count % self.files.per_segment * self._row_bytes)

    def release(self, first: int) -> None:
        self._maps = {n: rows for n, rows in self._maps.items() if n >= first // self.files.per_segment}
        self.files.release(first)

    def close(self) -> None:
        self._maps.clear()

    def check_sizes(self, first: int) -> None:
        for segment, (_, end) in self.files.covering(first, self._written):
            self._rows_on_disk(segment, end - 1)

    def verify(self, first: int) -> Iterator[Damaged]:
        """Reads every row. Damage runs from the first to the last bad row of each stretch that is read."""
        stride = max(1, 4 * MIB // self._row_bytes)
        for segment, (start, end) in self.files.covering(first, self.count):
            base = segment * self.files.per_segment
            try:
                self._rows_on_disk(segment, end - 1)
            except Damaged as damage:
                end = damage.start
                yield damage
            for at in range(start, end, stride):
                numbers = np.arange(at, min(end, at + stride))
                if len(bad := self._bad(self._map(segment, end - 1)[numbers - base], numbers)):
                    yield self.files.damaged("fails its checksum", int(bad[0]), int(bad[-1]) + 1)
            self.close()

    def _read_disk(self, rising: np.ndarray, words: np.ndarray) -> None:
        per = self.files.per_segment
        segments, positions = range(int(rising[0]) // per, int(rising[-1]) // per + 1), rising % per
        start = 0
        for segment, stop in zip(
            segments, rising.searchsorted([(n + 1) * per for n in segments]).tolist(), strict=True
        ):
            if start < stop:
                self._map(segment, rising.item(stop - 1)).take(
                    positions[start:stop], 0, words[start:stop], "clip"
                )
            start = stop
        if len(bad := self._bad(words, rising)):
            raise self.files.damaged("fails its checksum", int(bad[0]), int(bad[0]) + 1)

    def _bad(self, words: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return numbers[words @ self._factors != _salts(numbers)]

    def _rows_on_disk(self, segment: int, needed: int) -> int:
        rows = self.files.size(segment) // self._row_bytes
        if (end := segment * self.files.per_segment + rows) <= needed:
            raise self.files.damaged("is cut short", end)
        return rows

    def _map(self, segment: int, needed: int) -> np.ndarray:
        rows = self._maps.get(segment)
        if rows is None or segment * self.files.per_segment + len(rows) <= needed:
            length = self._rows_on_disk(segment, needed) * self._row_bytes
            with self.files.path(segment).open("rb") as file:
                mapped = map_for_random_reads(file.fileno(), length)
            rows = self._maps[segment] = np.frombuffer(mapped, "<u8").reshape(-1, len(self._factors))
        return rows

    def _records(self, words: np.ndarray) -> np.ndarray:
        return words.view(self._dtype)["record"][:, 0]


def _salts(numbers: np.ndarray) -> np.ndarray:
    return (numbers + 1).astype(np.uint64) * ROW_SALT


def _factors(words: int) -> np.ndarray:
    mixed = _salts(np.arange(words))
    factors = (mixed ^ (mixed >> np.uint64(31))) * ROW_SALT | np.uint64(1)
    factors[-1] = 1
    return factors
