"""An append-only log of images, compressed in small chunks that are checked at every read.

Record `r` is env `r % envs`'s. A chunk holds one env's successive frames, since those are alike and are read
together. All envs' chunks fill at the same step, and each goes to the lane that is shortest.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from heapq import heapreplace
from itertools import compress, repeat
from operator import add, getitem, mod, mul
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
import zstandard

from harness.replay.damage import Damage, Span, Unreadable
from harness.replay.layout import CHUNK_INDEX, LANES, Layout, Sizes
from harness.replay.mapping import Mapping
from harness.replay.rows import Rows
from harness.replay.segments import Segments
from harness.util.trees import State
from harness.util.units import KIB, MIB, round_up

# A small read costs no system call through a map. A large one waits for the disk only once through a file.
MAX_MAPPED_READ_BYTES = 2 * KIB
REMAP_GROWTH = 1.125
CHECKED_CHUNKS = 64
WRITTEN_BYTES = 4 * MIB  # of frames at a time


class Frames:
    def __init__(self, folder: Path, prefix: str, layout: Layout, sizes: Sizes) -> None:
        self._envs = sizes.envs
        self._per_chunk = layout.frames_per_chunk
        # Each env's chunk that is still filling.
        self._open = np.zeros((self._envs, self._per_chunk), layout.frame_dtype)
        self._open_bytes = self._open.view(np.uint8).reshape(self._envs, self._per_chunk, -1)
        self._columns = [self._open[name] for name in layout.frame_dtype.names or ()]
        self._filled = 0  # how many frames each open chunk has
        self.files = Segments(folder, f"{prefix}frames", sizes.chunks)
        self._at_once = min(self._envs, max(1, WRITTEN_BYTES // self._open[0].nbytes))
        self.index = Rows(folder, f"{prefix}chunks", CHUNK_INDEX, sizes.index_rows, self._at_once)
        self._maps: dict[tuple[int, int], Mapping] = {}
        self._file = lru_cache(sizes.open_files)(lambda *file: io.FileIO(self.files.path(*file)))
        self._compressor = zstandard.ZstdCompressor(level=3)  # It unpacks faster than level 1.
        self._decompressor = zstandard.ZstdDecompressor()

    @property
    def count(self) -> int:
        """Returns how many chunks have been written."""
        return self.index.count

    def append(self, count: int, columns: Sequence[Any]) -> None:
        """Adds a frame for each env, or several such rounds."""
        for start in range(0, count, self._envs):
            for column, values in zip(self._columns, columns, strict=True):
                if count == self._envs:
                    column[:, self._filled] = values
                else:
                    column[:, self._filled] = values[start : start + self._envs]
            self._filled = (self._filled + 1) % self._per_chunk
            if self._filled == 0:
                self._write_open_chunks()

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the records with these numbers, in the same shape. Each chunk is unpacked once."""
        out = np.empty(numbers.size * self._open.itemsize, np.uint8)
        runs = self._runs(numbers.ravel())
        written = int(runs[0].searchsorted(self.count))  # The runs after these are in open chunks.
        for chunk, place, start, stop in runs[:, written:].T.tolist():
            out[place : place + stop - start] = self._open_bytes[chunk - self.count].reshape(-1)[start:stop]
        entries = self.index.read(runs[0, :written]).tolist()
        target = out.data
        unpack = self._decompressor.decompress
        last_chunk = -1
        for entry, chunk, place, start, stop in zip(entries, *runs[:, :written].tolist(), strict=True):
            if chunk != last_chunk:
                unpacked = memoryview(unpack(self._read_chunk(chunk, *entry)))
                last_chunk = chunk
            target[place : place + stop - start] = unpacked[start:stop]
        return out.view(self._open.dtype).reshape(numbers.shape)

    def flush(self) -> None:
        """Does nothing, since a chunk is written as soon as it is full.

        The open ones go into the checkpoint.
        """

    def records_in(self, chunks: Span) -> Span:
        """Returns the records of every round of chunks that these chunks are part of."""
        start = chunks[0] // self._envs * self._envs
        stop = round_up(chunks[1], self._envs)
        return start * self._per_chunk, stop * self._per_chunk

    def check(self, segment: int, near: int | None = None, *, repair: bool) -> Iterator[Damage | None]:
        """Checks a segment, or only the part near one chunk. It yields None as a sign of life."""
        self.close()
        first = segment * self.files.per_segment
        end = min(self.count, first + self.files.per_segment)
        damages = [self.files.damage(segment, lane) for lane in range(LANES)]
        starts = range(first, end, CHECKED_CHUNKS)
        if near is not None:
            starts = starts[(near - first) // CHECKED_CHUNKS :][:1]
        for start in starts:
            chunks = np.arange(start, min(end, start + CHECKED_CHUNKS))
            entries, bad = self.index.peek(chunks)  # The index reports its own damage.
            for chunk, entry in zip(chunks[~bad].tolist(), entries[~bad].tolist(), strict=True):
                place, length, digest = entry
                offset, lane = divmod(place, LANES)
                is_there = self.files.size_on_disk(segment, lane) >= offset + length
                if is_there and _has_digest(self.files.read(segment, lane, offset, length), digest):
                    continue
                content = self.files.rebuild(segment, lane, offset, length)
                is_back = _has_digest(content, digest)
                if repair and is_back:
                    self.files.write(segment, lane, offset, content)
                yield replace(damages[lane], lost=None if is_back else (chunk, chunk + 1))
            yield None
        if repair:
            for lane in range(LANES):
                self.files.fill(segment, lane)

    def forget(self, first: int) -> None:
        """Notes that no record before number `first` will be read."""
        held = len(self.files.sizes)
        self.files.forget(first // (self._per_chunk * self._envs) * self._envs)
        self.index.forget(min(self.files.sizes, default=0) * self.files.per_segment)
        if len(self.files.sizes) < held:
            self.close()

    def save(self) -> State:
        return {"open": self._open_bytes[:, : self._filled], "files": self.files.save()}

    def load(self, state: State) -> None:
        self._filled = state["open"].shape[1]
        self._open_bytes[:, : self._filled] = state["open"]
        self.files.load(state["files"])

    def close(self) -> None:
        self._maps.clear()
        self._file.cache_clear()

    def _write_open_chunks(self) -> None:
        env = 0
        while env < self._envs:
            room = self.files.per_segment - self.count % self.files.per_segment
            full = self._open_bytes[env : env + min(room, self._at_once)]
            self._write(full)
            env += len(full)

    def _write(self, full: np.ndarray) -> None:
        """Compresses and writes chunks that all belong in one segment.

        There is a chunk for each env, so each loop over them is a `map`, which runs in C.
        """
        chunks = list(map(self._compressor.compress, full))
        lengths = list(map(len, chunks))
        segment = self.count // self.files.per_segment
        sizes = self.files.sizes.get(segment, [0] * LANES)
        # A place is offset * LANES + lane. `ends` is a heap of the places where the lanes end, and the next
        # three lines do, for each length: place = heapreplace(ends, ends[0] + length * LANES)
        ends = sorted(size * LANES + lane for lane, size in enumerate(sizes))
        moved = map(add, map(getitem, repeat(ends), repeat(0)), map(mul, lengths, repeat(LANES)))
        places = list(map(heapreplace, repeat(ends), moved))
        lanes = list(map(mod, places, repeat(LANES)))
        pieces = ((lane, b"".join(compress(chunks, map(lane.__eq__, lanes)))) for lane in set(lanes))
        self.files.append(segment, ((lane, np.frombuffer(piece, np.uint8)) for lane, piece in pieces))
        digests = list(map(xxhash.xxh3_64_intdigest, chunks))
        self.index.append(len(chunks), (places, lengths, digests))

    def _runs(self, numbers: np.ndarray) -> np.ndarray:
        """Returns a column for each run of neighbouring frames, in the order of their chunks.

        It has the chunk, and then in bytes the place in the output, and the start and stop in the chunk.
        """
        rows = numbers // self._envs
        rounds, positions = np.divmod(rows, self._per_chunk)
        begins = np.ones(len(numbers) + 1, bool)
        begins[1:-1] = (positions[1:] == 0) | (numbers[1:] - numbers[:-1] != self._envs)
        (edges,) = begins.nonzero()
        firsts = edges[:-1]
        chunks = (rounds - rows) * self._envs + numbers
        starts = positions.take(firsts)
        runs = np.array([chunks.take(firsts), firsts, starts, starts + edges[1:] - firsts])
        runs[1:] *= self._open.itemsize
        return runs.take(runs[0].argsort(), 1)

    def _read_chunk(self, chunk: int, place: int, length: int, digest: int) -> bytes | memoryview:
        """Returns a chunk's compressed bytes, checked."""
        file = (chunk // self.files.per_segment, place % LANES)
        offset = place // LANES
        content: bytes | memoryview = b""
        if length <= MAX_MAPPED_READ_BYTES:
            mapping = self._maps.get(file)
            if mapping:
                content = mapping.content[offset : offset + length]
            if not content:
                content = self._mapped(file, offset)[offset : offset + length]
        if len(content) < length:
            with suppress(OSError):  # The check that follows names the cause.
                opened = self._file(*file)
                opened.seek(offset)
                content = opened.read(length)
        if xxhash.xxh3_64_intdigest(content) != digest:
            raise Unreadable(self.files.log, chunk)
        return content

    def _mapped(self, file: tuple[int, int], offset: int) -> bytes | memoryview:
        """Returns what is mapped of a file. It maps the file again once that has grown enough."""
        mapping = self._maps.get(file)
        if not mapping or offset > REMAP_GROWTH * len(mapping.content):
            size = self.files.size_on_disk(*file)
            if size:
                mapping = Mapping(self.files.path(*file), size)
                self._maps[file] = mapping
        return mapping.content if mapping else b""


def _has_digest(content: np.ndarray, digest: int) -> bool:
    return xxhash.xxh3_64_intdigest(content.data) == digest
