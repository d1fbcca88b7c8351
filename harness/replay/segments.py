"""The files of one append-only log, any one of which can be rebuilt from the others.

A log is cut into segments, so that old data can be deleted. A segment is spread evenly over eight files, its
lanes, and a ninth holds their XOR. Where some lanes are longer than others, the XOR may still change, so
that part of it stays in memory and in the checkpoint until the segment is full.
"""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from harness.replay.damage import Damage
from harness.replay.layout import LANES
from harness.util import durable
from harness.util.trees import State
from harness.util.units import MIB

PARITY = LANES
# Dirty pages cannot be reclaimed under a memory cap until they are written out.
SYNC_BYTES = 16 * MIB
CHECKED_BYTES = MIB  # of one lane at a time


class Segments:
    def __init__(self, folder: Path, log: str, per_segment: int) -> None:
        self.log = log
        self.per_segment = per_segment
        self.first = 0  # the oldest record that is still needed
        self.sizes: dict[int, list[int]] = {}  # of each needed segment's lanes
        self._folder = folder
        self._open = -1  # the segment that is being written
        self._overhang = np.zeros(0, np.uint8)  # its parity beyond its shortest lane
        self._holed: set[int] = set()  # segments with a file that was cut between two writes
        self._unsynced: set[Path] = set()
        self._unsynced_bytes = 0

    def path(self, segment: int, lane: int) -> Path:
        return self._folder / f"{self.log}-{segment:06d}-{'p' if lane == PARITY else lane}.bin"

    def size(self, segment: int, lane: int) -> int:
        """Returns the size that a file should have."""
        sizes = self.sizes[segment]
        if lane != PARITY:
            return sizes[lane]
        return min(sizes) if segment == self._open else max(sizes)

    def size_on_disk(self, segment: int, lane: int) -> int:
        try:
            return self.path(segment, lane).stat().st_size
        except FileNotFoundError:
            return 0

    def is_whole(self, segment: int) -> bool:
        """Says whether each of a segment's files is there in full. It reads none of them."""
        has_all = all(
            self.size_on_disk(segment, lane) >= self.size(segment, lane) for lane in range(LANES + 1)
        )
        return has_all and segment not in self._holed

    def append(self, segment: int, pieces: Iterable[tuple[int, np.ndarray]]) -> None:
        """Adds bytes to some of the lanes, and keeps the parity up to date."""
        if segment != self._open:
            if len(self._overhang):
                self._extend(self._open, PARITY, self.size(self._open, PARITY), self._overhang)
            self._open = segment
            self._overhang = np.zeros(0, np.uint8)
            self.sizes[segment] = [0] * LANES
        sizes = self.sizes[segment]
        overhang = self._overhang
        settled = min(sizes)
        for lane, piece in pieces:
            start = sizes[lane] - settled
            more = start + len(piece) - len(overhang)
            if more > 0:
                overhang = np.concatenate([overhang, np.zeros(more, np.uint8)])
            overhang[start : start + len(piece)] ^= piece
            self._extend(segment, lane, sizes[lane], piece)
            sizes[lane] += len(piece)
        done = min(sizes) - settled
        if done:
            self._extend(segment, PARITY, settled, overhang[:done])
        self._overhang = overhang[done:]
        if self._unsynced_bytes >= SYNC_BYTES:
            durable.sync_files(self.take_unsynced())

    def write(self, segment: int, lane: int, offset: int, content: np.ndarray) -> int:
        """Writes at an offset, and returns the size that the file had."""
        path = self.path(segment, lane)
        self._unsynced.add(path)
        self._unsynced_bytes += content.nbytes
        return durable.write_at(path, offset, content.data)

    def read(self, segment: int, lane: int, offset: int, length: int) -> np.ndarray:
        """Returns bytes of one file. Zeros stand for whatever is not there, or cannot be read."""
        content = np.zeros(length, np.uint8)
        size = self.size(segment, lane)
        try:
            with self.path(segment, lane).open("rb") as file:
                file.seek(offset)
                file.readinto(content[: max(0, size - offset)].data)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
        if lane == PARITY and segment == self._open and offset + length > size:
            held = self._overhang[max(0, offset - size) : offset + length - size]
            content[max(0, size - offset) :][: len(held)] = held
        return content

    def rebuild(self, segment: int, lane: int, offset: int, length: int) -> np.ndarray:
        """Returns what these bytes were, if the other files are right."""
        content = np.zeros(length, np.uint8)
        for other in {*range(LANES + 1)} - {lane}:
            content ^= self.read(segment, other, offset, length)
        return content

    def check_parity(self, segment: int, *, repair: bool) -> Iterator[Damage | None]:
        """Checks a segment's parity, once its lanes are repaired. It yields None as a sign of life."""
        size = self.size(segment, PARITY)
        damage = self.damage(segment, PARITY)
        for offset in range(0, size, CHECKED_BYTES):
            length = min(CHECKED_BYTES, size - offset)
            right = self.rebuild(segment, PARITY, offset, length)
            is_there = self.size_on_disk(segment, PARITY) >= offset + length
            is_right = is_there and np.array_equal(right, self.read(segment, PARITY, offset, length))
            if repair and not is_right:
                self.write(segment, PARITY, offset, right)
            yield None if is_right else damage
        if repair:
            self._holed.discard(segment)
        if repair and segment == self._open:  # It must fit the lanes as they are, also after a loss.
            self._overhang = self.rebuild(segment, PARITY, size, len(self._overhang))

    def damage(self, segment: int, lane: int) -> Damage:
        """Returns what to report if this file turns out to be damaged."""
        path = self.path(segment, lane)
        if not path.exists():
            problem = "is missing"
        elif self.size_on_disk(segment, lane) < self.size(segment, lane):
            problem = "is cut short"
        else:
            problem = "fails its checksum"
        return Damage(self.log, f"{self._folder.name}/{path.name} {problem}")

    def fill(self, segment: int, lane: int) -> None:
        """Brings a file up to its size, whatever could be repaired."""
        size = self.size(segment, lane)
        if self.size_on_disk(segment, lane) < size:
            self.write(segment, lane, size - 1, np.zeros(1, np.uint8))

    def take_unsynced(self) -> set[Path]:
        unsynced = self._unsynced
        self._unsynced = set()
        self._unsynced_bytes = 0
        return unsynced

    def forget(self, first: int) -> None:
        """Notes that no older record will be read. Its file stays until it is released."""
        self.first = max(self.first, first)
        oldest = min(self.first // self.per_segment, self._open)
        self.sizes = {segment: sizes for segment, sizes in self.sizes.items() if segment >= oldest}

    def save(self) -> State:
        return {"first": self.first, "sizes": self.sizes, "overhang": self._overhang}

    def load(self, state: State) -> None:
        self.first = state["first"]
        self._overhang = state["overhang"].copy()
        self.sizes = {segment: list(sizes) for segment, sizes in state["sizes"].items()}
        self._open = max(self.sizes, default=-1)

    def cut(self) -> None:
        """Drops all that was written after the loaded state."""
        for path, segment, lane in self._on_disk():
            with durable.writing(path):
                if segment > self._open:
                    path.unlink()
                elif segment == self._open and path.stat().st_size > self.size(segment, lane):
                    os.truncate(path, self.size(segment, lane))

    def release(self, first: int, end: int) -> None:
        """Deletes the segments that a state with these records has no use for."""
        for path, segment, _ in self._on_disk():
            if segment < min(first, end - 1) // self.per_segment:
                path.unlink(missing_ok=True)

    def _extend(self, segment: int, lane: int, offset: int, content: np.ndarray) -> None:
        if self.write(segment, lane, offset, content) < offset:
            self._holed.add(segment)

    def _on_disk(self) -> list[tuple[Path, int, int]]:
        """Returns the path, the segment and the lane of each file of this log."""
        pattern = re.compile(rf"{self.log}-(?P<segment>\d+)-(?P<lane>[0-7p])\.bin")
        files = []
        for path in self._folder.iterdir():
            match = pattern.fullmatch(path.name)
            if match:
                lane = PARITY if match["lane"] == "p" else int(match["lane"])
                files.append((path, int(match["segment"]), lane))
        return files
