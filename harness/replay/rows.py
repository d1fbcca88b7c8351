"""An append-only log of fixed-size records, each with a check word that is tested at every read.

A row's words, each times its own odd number, add up to a multiple of the row's number. So any change
within one word is caught for certain, as is a zeroed or misplaced row, in one product for a whole batch.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.replay.damage import Damage, Unreadable
from harness.replay.layout import LANES, block_rows, row_bytes
from harness.replay.mapping import Mapping, gather
from harness.replay.segments import CHECKED_BYTES, Segments
from harness.trees import State
from harness.units import KIB

TAIL_BYTES = 256 * KIB
ROW_SALT = np.uint64(0x9E3779B97F4A7C15)


class RowFormat:
    """Records as rows of 8-byte words, of which the last is the check word."""

    def __init__(self, dtype: np.dtype) -> None:
        self.bytes = row_bytes(dtype)
        self._dtype = np.dtype({"names": ["record"], "formats": [dtype], "itemsize": self.bytes})
        mixed = _salts(np.arange(self.bytes // 8))
        self._factors = (mixed ^ (mixed >> np.uint64(31))) * ROW_SALT | np.uint64(1)
        self._factors[-1] = 1

    def words(self, content: np.ndarray) -> np.ndarray:
        return content.view("<u8").reshape(-1, len(self._factors))

    def records(self, words: np.ndarray) -> np.ndarray:
        return words.view(self._dtype)["record"][:, 0]

    def seal(self, words: np.ndarray, numbers: np.ndarray) -> None:
        words[:, -1] = _salts(numbers) - words[:, :-1] @ self._factors[:-1]

    def are_bad(self, words: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return words @ self._factors != _salts(numbers)


class Rows:
    """Blocks of a few rows go to a segment's lanes in turn. The newest rows wait in a tail."""

    def __init__(self, folder: Path, log: str, dtype: np.dtype, per_segment: int, at_once: int = 1) -> None:
        self.files = Segments(folder, log, per_segment)
        self.count = self._written = 0
        self._format = RowFormat(dtype)
        self._block, self._tail_rows = (
            block_rows(self._format.bytes),
            max(1, TAIL_BYTES // self._format.bytes),
        )
        self._tail = self._format.words(
            np.zeros((self._tail_rows + at_once - 1) * self._format.bytes, np.uint8)
        )
        self._tail_address = self._tail.ctypes.data
        self._columns = [self._format.records(self._tail)[name] for name in dtype.names or ()]
        self.close()

    def append(self, count: int, columns: Iterable[Any]) -> None:
        """Takes `count` values for each field."""
        at = self.count - self._written
        for column, values in zip(self._columns, columns, strict=True):
            column[at : at + count] = values
        self.count += count
        if at + count >= self._tail_rows:
            self.flush()

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """The records with these numbers, in the same shape."""
        flat = numbers.ravel()
        records, bad = self.peek(flat)
        if bad.any():
            raise Unreadable(self.files.log, int(flat[bad.argmax()]))
        return records.reshape(numbers.shape)

    def peek(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records as they are, and which of them are bad."""
        newest = numbers.max(initial=-1)
        if newest >= self.count or numbers.min(initial=self.count) < self.oldest:
            raise IndexError(f"The replay's {self.files.log} does not have all these records.")
        segments, rows = np.divmod(numbers, self.files.per_segment)
        blocks, within = np.divmod(rows, self._block)
        stripes, lanes = np.divmod(blocks, LANES)
        files = (segments - self._first_mapped) * LANES + lanes
        offsets = (stripes * self._block + within) * self._format.bytes
        fresh = numbers >= self._written if newest >= self._written else None
        if fresh is not None:
            files[fresh], offsets[fresh] = -1, (numbers[fresh] - self._written) * self._format.bytes
        if not (starts := self._addresses.take(files)).all():
            self._map(np.unique(files[starts == 0]))
            starts = self._addresses.take(files)
            offsets[starts == 0], starts[starts == 0] = 0, self._blank.ctypes.data
        words = gather(starts + offsets, self._format.bytes)
        bad = self._format.are_bad(words, numbers)
        return self._format.records(words), bad if fresh is None else bad & ~fresh

    @property
    def oldest(self) -> int:
        return self._first_mapped * self.files.per_segment

    def flush(self) -> None:
        per, tail = self.files.per_segment, self._tail
        while self._written < self.count:
            segment = self._written // per
            numbers = np.arange(self._written, min(self.count, (segment + 1) * per))
            words, tail, lanes = tail[: len(numbers)], tail[len(numbers) :], numbers // self._block % LANES
            self._format.seal(words, numbers)
            pieces = ((lane, words[lanes == lane].view(np.uint8).ravel()) for lane in range(LANES))
            self.files.append(segment, ((lane, piece) for lane, piece in pieces if len(piece)))
            self._written += len(numbers)
            self._unmap(segment)

    def check(self, segment: int, near: int | None = None, *, repair: bool) -> Iterator[Damage | None]:
        """Reads a segment, or only the part near one record. It yields None as a sign of life."""
        self._unmap(segment)
        size, stripe = self._format.bytes, LANES * self._block
        stride = max(1, CHECKED_BYTES // (size * self._block)) * self._block
        starts = range(0, max(self.files.sizes[segment]) // size, stride)
        if near is not None:
            starts = starts[near % self.files.per_segment // (LANES * stride) :][:1]
        for lane in range(LANES):
            damage, rows = self.files.damage(segment, lane), self.files.size(segment, lane) // size
            for start in (start for start in starts if start < rows):
                stripes, within = np.divmod(np.arange(start, min(rows, start + stride)), self._block)
                numbers = segment * self.files.per_segment + stripes * stripe + lane * self._block + within
                place = segment, lane, start * size, len(numbers) * size
                words = self._format.words(self.files.read(*place))
                is_cut = self.files.size_on_disk(segment, lane) < (start + len(numbers)) * size
                if not ((bad := self._format.are_bad(words, numbers)).any() or is_cut):
                    yield None
                    continue
                words[bad] = self._format.words(self.files.rebuild(*place))[bad]
                lost = numbers[self._format.are_bad(words, numbers)]
                if repair:
                    self.files.write(*place[:3], words)
                yield replace(damage, lost=(int(lost[0]), int(lost[-1]) + 1) if len(lost) else None)

    def forget(self, first: int) -> None:
        self.files.forget(first)
        if min(self.files.sizes, default=0) != self._first_mapped:
            self.close()

    def save(self) -> State:
        return {"count": self.count, "files": self.files.save()}

    def load(self, state: State) -> None:
        self.count = self._written = state["count"]
        self.files.load(state["files"])
        self.close()

    def close(self) -> None:
        """Gives up the maps, which the next read makes again."""
        self._maps: dict[int, Mapping] = {}
        self._first_mapped, self._addresses = min(self.files.sizes, default=0), np.array([self._tail_address])
        self._blank = np.zeros(self._format.bytes // 8, "<u8")
        self._unmap(max(self.files.sizes, default=0))

    def _map(self, files: np.ndarray) -> None:
        """A file that is too short gets no address, so that its rows read as bad."""
        for file in files.tolist():
            segment, lane = self._first_mapped + file // LANES, file % LANES
            if self.files.size_on_disk(segment, lane) >= (size := self.files.size(segment, lane)):
                self._maps[file] = Mapping(self.files.path(segment, lane), size)
                self._addresses[file] = self._maps[file].address

    def _unmap(self, segment: int) -> None:
        """`_addresses` has one for each file from the first needed segment on, and last the tail's."""
        first = (segment - self._first_mapped) * LANES
        if (more := first + LANES + 1 - len(self._addresses)) > 0:
            self._addresses = np.insert(self._addresses, -1, np.zeros(more, np.int64))
        self._addresses[first : first + LANES] = 0
        for file in range(first, first + LANES):
            self._maps.pop(file, None)


def _salts(numbers: np.ndarray) -> np.ndarray:
    return (numbers + 1).astype(np.uint64) * ROW_SALT
