"""An append-only log of images, compressed in small chunks that are checked at every read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
import zstandard

from harness.replay.layout import CHUNK_INDEX, Layout
from harness.replay.reader import Reader
from harness.replay.rows import Rows
from harness.replay.segments import Damaged, Segments


class Frames:
    def __init__(self, folder: Path, layout: Layout, env: int) -> None:
        self.per_chunk = layout.frames_per_chunk
        self._open = np.zeros(self.per_chunk, layout.frame_dtype)
        self._open_bytes = self._open.view(np.uint8).reshape(self.per_chunk, -1)
        per_segment = layout.per_segment(self._open.nbytes, self.per_chunk * layout.envs)
        self.files = Segments(folder, f"frames{env}", per_segment)
        self.index = Rows(folder, f"chunks{env}", CHUNK_INDEX, per_segment)
        self._filled = 0
        self._readers: dict[int, Reader] = {}
        self._compressor = zstandard.ZstdCompressor(level=3)  # It unpacks faster than level 1.
        self._decompressor = zstandard.ZstdDecompressor()
        self._segment_bytes = 0

    def append(self, record: tuple[Any, ...]) -> None:
        self._open[self._filled] = record
        self._filled += 1
        if self._filled < self.per_chunk:
            return
        segment, position = divmod(self.index.count, self.files.per_segment)
        offset = self._segment_bytes if position else 0
        chunk = self._compressor.compress(self._open_bytes.data)
        self.files.append(segment, chunk)
        self.index.append((offset, len(chunk), xxhash.xxh3_64_intdigest(chunk)))
        self._segment_bytes, self._filled = offset + len(chunk), 0

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """The records with these numbers, in the same shape. Each chunk is unpacked once."""
        size = self._open.itemsize
        out = np.empty(numbers.size * size, np.uint8)
        target, wanted = out.data, self._runs(numbers.ravel())
        for place, start, stop in wanted.pop(self.index.count, ()):
            out[place : place + stop - start] = self._open_bytes.reshape(-1)[start:stop]
        entries = self.index.read(np.fromiter(wanted, np.int64)).tolist()
        for (chunk, runs), entry in zip(wanted.items(), entries, strict=True):
            unpacked = memoryview(self._decompressor.decompress(self._read_chunk(chunk, *entry)))
            for place, start, stop in runs:
                target[place : place + stop - start] = unpacked[start:stop]
        return out.view(self._open.dtype).reshape(numbers.shape)

    def open_chunk(self) -> np.ndarray:
        return self._open_bytes[: self._filled]

    def reopen(self, chunks: int) -> None:
        self.index.reopen(chunks)

    def flush(self) -> None:
        """A chunk is written as soon as it is full. The open one goes into the checkpoint."""

    def load_open_chunk(self, open_chunk: np.ndarray) -> None:
        self._filled = len(open_chunk)
        self._open_bytes[: self._filled] = open_chunk

    def cut(self) -> None:
        """Drops what a dead writer added after the point that this log was reopened at."""
        self.close()
        chunks = self.index.count
        self._segment_bytes = self._end_of(chunks - 1) if chunks % self.files.per_segment else 0
        self.files.cut(chunks, self._segment_bytes)

    def release(self, first: int) -> None:
        for segment in [n for n in self._readers if n < first // self.files.per_segment]:
            self._readers.pop(segment).close()
        self.files.release(first)

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def check_sizes(self, first: int) -> None:
        for segment, (start, end) in self.files.covering(first, self.index.count):
            if (size := self.files.size(segment)) < self._end_of(end - 1):
                entries = self.index.read(np.arange(start, end))
                whole = int(np.searchsorted(entries["offset"] + entries["length"], size, side="right"))
                raise self.files.damaged("is cut short", start + whole)

    def verify(self, first: int) -> Iterator[Damaged]:
        """Reads every chunk, and yields each damaged one."""
        for _, (start, end) in self.files.covering(first, self.index.count):
            try:
                entries = self.index.read(np.arange(start, end)).tolist()
            except Damaged:
                continue  # The index reports its own damage.
            for chunk, entry in enumerate(entries, start):
                try:
                    self._read_chunk(chunk, *entry)
                except Damaged as damage:
                    yield damage
            self.close()

    def _runs(self, numbers: np.ndarray) -> dict[int, list[list[int]]]:
        """Each chunk's runs of neighbouring records, in bytes: the place in the output, start and stop."""
        chunks, positions = np.divmod(numbers, self.per_chunk)
        begins = positions == 0
        begins[:1] = True
        begins[1:] |= numbers[1:] != numbers[:-1] + 1
        firsts, size = begins.nonzero()[0], self._open.itemsize
        starts = positions[firsts] * size
        stops = starts + (np.append(firsts[1:], len(numbers)) - firsts) * size
        runs: dict[int, list[list[int]]] = {}
        for chunk, run in zip(
            chunks[firsts].tolist(), np.array([firsts * size, starts, stops]).T.tolist(), strict=True
        ):
            runs.setdefault(chunk, []).append(run)
        return runs

    def _end_of(self, chunk: int) -> int:
        entry = self.index.one(chunk)
        return int(entry["offset"] + entry["length"])

    def _read_chunk(self, chunk: int, offset: int, length: int, digest: int) -> bytes:
        segment = chunk // self.files.per_segment
        try:
            content = (self._readers.get(segment) or self._open_reader(segment)).read(offset, length)
        except FileNotFoundError:
            raise self.files.damaged("is missing", segment * self.files.per_segment) from None
        if xxhash.xxh3_64_intdigest(content) != digest:
            problem = "is cut short" if len(content) < length else "fails its checksum"
            raise self.files.damaged(problem, chunk, chunk + 1)
        return content

    def _open_reader(self, segment: int) -> Reader:
        self._readers[segment] = Reader(self.files.path(segment))
        return self._readers[segment]
