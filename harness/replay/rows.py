"""An append-only log of fixed-size records, each with a check word that is tested at every read.

A row's words, each times its own odd number, add up to a multiple of the row's number. So any change
within one word is caught for certain, as is a zeroed or misplaced row, in one product for a whole batch.
"""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.kernels import library
from harness.replay.damage import Damage, Unreadable
from harness.replay.layout import LANES, block_rows, row_bytes
from harness.replay.mapping import Mapping
from harness.replay.segments import CHECKED_BYTES, Segments
from harness.util.trees import State
from harness.util.units import KIB

TAIL_BYTES = 256 * KIB
ROW_SALT = np.array(0x9E3779B97F4A7C15, np.uint64)


class RowFormat:
    """Records as rows of 8-byte words, of which the last is the check word."""

    def __init__(self, dtype: np.dtype) -> None:
        self.bytes = row_bytes(dtype)
        self._dtype = dtype
        self._strides = (self.bytes,)
        mixed = _salts(np.arange(self.bytes // 8))
        self.factors = (mixed ^ (mixed >> np.uint64(31))) * ROW_SALT | np.uint64(1)
        self.factors[-1] = 1

    def words(self, content: np.ndarray) -> np.ndarray:
        return content.view("<u8").reshape(-1, len(self.factors))

    def records(self, rows: np.ndarray, count: int | None = None) -> np.ndarray:
        return np.ndarray(len(rows) if count is None else count, self._dtype, rows, 0, self._strides)

    def seal(self, words: np.ndarray, numbers: np.ndarray) -> None:
        """Writes the check word of each row."""
        words[:, -1] = _salts(numbers) - words[:, :-1] @ self.factors[:-1]

    def are_bad(self, words: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return words @ self.factors != _salts(numbers)


class _Log(ctypes.Structure):
    """`struct log` of kernels/rows.c."""

    _fields_ = (
        ("files", ctypes.c_uint64),
        ("tail", ctypes.c_uint64),
        ("factors", ctypes.c_uint64),
        ("salt", ctypes.c_uint64),
        ("words", ctypes.c_uint64),
        ("lanes", ctypes.c_uint64),
        ("block", ctypes.c_uint64),
        ("per_segment", ctypes.c_uint64),
        ("oldest", ctypes.c_uint64),
        ("written", ctypes.c_uint64),
        ("count", ctypes.c_uint64),
    )


class Rows:
    """One log of rows.

    Blocks of a few rows go to a segment's lanes in turn. The newest rows wait in a tail.
    """

    def __init__(self, folder: Path, log: str, dtype: np.dtype, per_segment: int, at_once: int = 1) -> None:
        self.files = Segments(folder, log, per_segment)
        self.count = 0
        self._written = 0  # The rows after these are in the tail.
        self._format = RowFormat(dtype)
        self._block = block_rows(self._format.bytes)
        self._tail_rows = max(1, TAIL_BYTES // self._format.bytes)
        tail_bytes = (self._tail_rows + at_once - 1) * self._format.bytes
        self._tail = self._format.words(np.zeros(tail_bytes, np.uint8))
        self._tail_bytes = self._tail.data.cast("B")
        self._gap = bytes(self._format.bytes - dtype.itemsize)  # from a record's end to the next row
        self._columns = [self._format.records(self._tail)[name] for name in dtype.names or ()]
        self._log = _Log(
            tail=self._tail.ctypes.data,
            factors=self._format.factors.ctypes.data,
            salt=int(ROW_SALT),
            words=self._tail.shape[1],
            lanes=LANES,
            block=self._block,
            per_segment=per_segment,
        )
        self.address = ctypes.addressof(self._log)  # for a kernel that reads
        self.close()

    def append(self, count: int, columns: Iterable[Any]) -> None:
        """Adds `count` records, given as a column of values for each field."""
        at = self.count - self._written
        places = slice(at, at + count)
        for column, values in zip(self._columns, columns, strict=True):
            column[places] = values
        self.count += count
        self._log.count = self.count
        if at + count >= self._tail_rows:
            self.flush()

    def append_packed(self, records: list[bytes]) -> None:
        """Adds records, each given as its bytes."""
        while records:
            at = self.count - self._written
            fitting = records[: self._tail_rows - at]
            content = self._gap.join(fitting)
            start = at * self._format.bytes
            self._tail_bytes[start : start + len(content)] = content
            self.count += len(fitting)
            self._log.count = self.count
            if at + len(fitting) < self._tail_rows:
                return
            self.flush()
            records = records[len(fitting) :]

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the records with these numbers, in the same shape."""
        records, bad = self._gather(numbers)
        if bad:
            raise Unreadable(self.files.log, numbers.item(bad.index(1)))
        return records if numbers.ndim == 1 else records.reshape(numbers.shape)

    def peek(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the records as they are, and which of them are bad."""
        records, bad = self._gather(numbers)
        return records, np.frombuffer(bad or bytes(len(numbers)), bool)

    def flush(self) -> None:
        """Writes the tail to the files."""
        per_segment = self.files.per_segment
        tail = self._tail
        while self._written < self.count:
            segment = self._written // per_segment
            numbers = np.arange(self._written, min(self.count, (segment + 1) * per_segment))
            words = tail[: len(numbers)]
            tail = tail[len(numbers) :]
            lanes = numbers // self._block % LANES
            self._format.seal(words, numbers)
            pieces = ((lane, words[lanes == lane].view(np.uint8).ravel()) for lane in range(LANES))
            self.files.append(segment, ((lane, piece) for lane, piece in pieces if len(piece)))
            self._written += len(numbers)
            self._log.written = self._written
            self._unmap(segment)

    def check(self, segment: int, near: int | None = None, *, repair: bool) -> Iterator[Damage | None]:
        """Checks a segment, or only the part near one record. It yields None as a sign of life."""
        self._unmap(segment)
        size = self._format.bytes
        stride = max(1, CHECKED_BYTES // (size * self._block)) * self._block
        starts = range(0, max(self.files.sizes[segment]) // size, stride)  # as rows of a lane
        if near is not None:
            starts = starts[near % self.files.per_segment // (LANES * stride) :][:1]
        for lane in range(LANES):
            damage = self.files.damage(segment, lane)
            rows = self.files.size(segment, lane) // size
            for start in starts:
                if start < rows:
                    stop = min(rows, start + stride)
                    yield self._check_rows(segment, lane, range(start, stop), damage, repair=repair)

    def forget(self, first: int) -> None:
        self.files.forget(first)
        if min(self.files.sizes, default=0) != self._first_mapped:
            self.close()

    def save(self) -> State:
        return {"count": self.count, "files": self.files.save()}

    def load(self, state: State) -> None:
        self.count = self._written = state["count"]
        self._log.count = self._log.written = self.count
        self.files.load(state["files"])
        self.close()

    def close(self) -> None:
        """Gives up the maps, which the next read makes again."""
        self._maps: dict[int, Mapping] = {}
        self._first_mapped = min(self.files.sizes, default=0)
        self._log.oldest = self._first_mapped * self.files.per_segment
        self._addresses = np.zeros(0, np.uint64)
        self._unmap(max(self.files.sizes, default=0))

    def _check_rows(
        self, segment: int, lane: int, rows: range, damage: Damage, *, repair: bool
    ) -> Damage | None:
        """Checks some rows of one lane. If any is bad, it returns `damage` with the records that are lost."""
        blocks, within = np.divmod(np.arange(rows.start, rows.stop), self._block)
        numbers = segment * self.files.per_segment + (blocks * LANES + lane) * self._block + within
        offset = rows.start * self._format.bytes
        length = len(rows) * self._format.bytes
        words = self._format.words(self.files.read(segment, lane, offset, length))
        is_cut = self.files.size_on_disk(segment, lane) < offset + length
        bad = self._format.are_bad(words, numbers)
        if not (bad.any() or is_cut):
            return None
        words[bad] = self._format.words(self.files.rebuild(segment, lane, offset, length))[bad]
        lost = numbers[self._format.are_bad(words, numbers)]
        if repair:
            self.files.write(segment, lane, offset, words)
        return replace(damage, lost=(int(lost[0]), int(lost[-1]) + 1) if len(lost) else None)

    def _gather(self, numbers: np.ndarray) -> tuple[np.ndarray, bytes | None]:
        """Returns the records, and a flag for each if any is bad. Files are mapped when first needed."""
        count = numbers.size
        wanted = numbers.astype(np.int64, copy=False).tobytes()  # ctypes takes bytes faster than an array.
        rows = np.empty(count * self._format.bytes + count + 1, np.uint8)  # The flags come last.
        arguments = (self._log, wanted, count, ctypes.c_ubyte.from_buffer(rows.data))
        bad = _kernel()(*arguments)
        if bad < 0:
            raise IndexError(f"The replay's {self.files.log} does not have all these records.")
        if bad:  # Most likely, their files are not mapped yet.
            flags = rows[-count - 1 : -1].view(bool)
            missed = numbers.ravel()[flags]
            segments = missed // self.files.per_segment - self._first_mapped
            self._map(np.unique(segments * LANES + missed // self._block % LANES))
            bad = _kernel()(*arguments)
        return self._format.records(rows, count), flags.tobytes() if bad else None

    def _map(self, files: np.ndarray) -> None:
        """Maps these files. One that is too short gets no map, so that its rows read as bad."""
        for file in set(files.tolist()) - self._maps.keys():
            segment = self._first_mapped + file // LANES
            lane = file % LANES
            size = self.files.size(segment, lane)
            if self.files.size_on_disk(segment, lane) >= size:
                self._maps[file] = Mapping(self.files.path(segment, lane), size)
                self._addresses[file] = self._maps[file].address

    def _unmap(self, segment: int) -> None:
        first = (segment - self._first_mapped) * LANES
        more = first + LANES - len(self._addresses)
        if more > 0:
            self._addresses = np.pad(self._addresses, (0, more))
            self._log.files = self._addresses.ctypes.data
        self._addresses[first : first + LANES] = 0
        for file in range(first, first + LANES):
            self._maps.pop(file, None)


@cache
def _kernel() -> Any:
    gather = library.load().gather
    number = ctypes.c_int64
    gather.argtypes = [ctypes.POINTER(_Log), ctypes.c_char_p, number, ctypes.POINTER(ctypes.c_ubyte)]
    gather.restype = number
    return gather


def extremes(numbers: np.ndarray) -> tuple[int, int]:
    """Returns the lowest and the highest, in a third of the time that `min` and `max` take for a batch."""
    return numbers.item(numbers.argmin()), numbers.item(numbers.argmax())


def _salts(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.uint64) * ROW_SALT + ROW_SALT
