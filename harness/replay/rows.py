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
from harness.replay.mapping import Mapping, gather, place_of
from harness.replay.segments import CHECKED_BYTES, Segments
from harness.trees import State
from harness.units import KIB

TAIL_BYTES = 256 * KIB
ROW_SALT = np.array(0x9E3779B97F4A7C15, np.uint64)


class RowFormat:
    """Records as rows of 8-byte words, of which the last is the check word."""

    def __init__(self, dtype: np.dtype) -> None:
        self.bytes = row_bytes(dtype)
        self._dtype, self._strides = dtype, (self.bytes,)
        mixed = _salts(np.arange(self.bytes // 8))
        self._factors = (mixed ^ (mixed >> np.uint64(31))) * ROW_SALT | np.uint64(1)
        self._factors[-1] = 1

    def words(self, content: np.ndarray) -> np.ndarray:
        return content.view("<u8").reshape(-1, len(self._factors))

    def records(self, words: np.ndarray) -> np.ndarray:
        return np.ndarray(len(words), self._dtype, words, 0, self._strides)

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
        self._tail_place, self._words = place_of(self._tail.ctypes.data), self._tail.shape[1]
        # As arrays, which NumPy takes sooner than ints. A stripe, one block in each lane, is a power of two.
        stripe = LANES * self._block
        self._per_segment, self._block_words = np.array(per_segment), np.array(self._block * self._words)
        self._stripe_bits, self._stripe_mask = np.array(stripe.bit_length() - 1), np.array(stripe - 1)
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
        if np.count_nonzero(bad):
            raise Unreadable(self.files.log, int(flat[bad.argmax()]))
        return records.reshape(numbers.shape)

    def peek(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records as they are, and which of them are bad. Each call to NumPy counts here."""
        lowest, highest = extremes(numbers) if len(numbers) else (self.count, -1)
        if highest >= self.count or lowest < self.oldest:
            raise IndexError(f"The replay's {self.files.log} does not have all these records.")
        if lowest >= self._written:
            words = self._tail.take(numbers - self._written, 0)
            return self._format.records(words), np.zeros(len(numbers), bool)
        if highest < self._written:
            words = gather(self._locate(numbers), self._format.bytes)
            return self._format.records(words), self._format.are_bad(words, numbers)
        is_written = numbers < self._written
        places = numbers * self._words + (self._tail_place - self._written * self._words)
        np.putmask(places, is_written, self._locate(np.minimum(numbers, self._written - 1)))
        words = gather(places, self._format.bytes)
        return self._format.records(words), self._format.are_bad(words, numbers) & is_written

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
        self._first_mapped = min(self.files.sizes, default=0)
        self._origins = np.zeros((0, LANES, self._block), np.int64)
        self._blank = np.zeros(self._words, "<u8")
        self._unmap(max(self.files.sizes, default=0))

    def _locate(self, numbers: np.ndarray) -> np.ndarray:
        """Where written rows are in memory.

        `_origins` has a number for each needed segment and each row of a stripe: where that row of the
        log's very first stripe would be, if the segment's file began that early. It is 0 without a map.
        """
        segments = numbers // self._per_segment
        if self._first_mapped:
            segments -= self._first_mapped
        entries = segments << self._stripe_bits | numbers & self._stripe_mask
        offsets, origins = (numbers >> self._stripe_bits) * self._block_words, self._origins.take(entries)
        if np.count_nonzero(origins) == len(origins):
            return origins + offsets
        self._map(np.unique(entries[origins == 0] // self._block))
        origins = self._origins.take(entries)
        return np.where(origins, origins + offsets, place_of(self._blank.ctypes.data))

    def _map(self, files: np.ndarray) -> None:
        """A file that is too short gets no map, so that its rows read as bad."""
        for file in files.tolist():
            segment, lane = self._first_mapped + file // LANES, file % LANES
            if self.files.size_on_disk(segment, lane) >= (size := self.files.size(segment, lane)):
                self._maps[file] = Mapping(self.files.path(segment, lane), size)
                rows = np.arange(self._block) - segment * self.files.per_segment // LANES
                self._origins[file // LANES, lane] = place_of(self._maps[file].address) + rows * self._words

    def _unmap(self, segment: int) -> None:
        place = segment - self._first_mapped
        if (more := place + 1 - len(self._origins)) > 0:
            self._origins = np.pad(self._origins, ((0, more), (0, 0), (0, 0)))
        self._origins[place] = 0
        for file in range(place * LANES, (place + 1) * LANES):
            self._maps.pop(file, None)


def extremes(numbers: np.ndarray) -> tuple[int, int]:
    """The lowest and the highest, in a third of the time that `min` and `max` take for a batch."""
    return numbers.item(numbers.argmin()), numbers.item(numbers.argmax())


def _salts(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.uint64) * ROW_SALT + ROW_SALT
