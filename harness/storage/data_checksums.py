"""A checksum of each folder of env.data, which reads a bounded number of bytes however large the folder is.

It covers every file's name and size, and the content of the smallest files up to READ_BYTES. Of the other
files it covers the time of their last change, and samples from the largest.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash
from pydantic import BaseModel

from harness.errors import HarnessError
from harness.storage.archive import project_files
from harness.util import assets, durable
from harness.util.units import GIB, KIB, MIB

READ_BYTES = 2 * GIB
LEAST_BYTES_EACH = 32 * KIB  # Opening a small file takes as long as reading this much.
SAMPLED_FILES = 64
SAMPLES = 16  # of each of those
SAMPLE_BYTES = 64 * KIB
# A file system's clock is coarse, so a file this new could change again and keep its times.
SETTLED_NS = 3 * 10**9


class DataChecksum(BaseModel):
    files: int
    bytes: int
    content: str
    times: str | None = None  # of the files that were not read whole

    def __str__(self) -> str:
        return self.content if self.times is None else f"{self.content}-{self.times[:8]}"


class _File(NamedTuple):
    size: int
    name: str
    modified_ns: int
    touched_ns: int  # No program can set this one back.
    inode: int


def of_folders(folders: Sequence[str]) -> list[DataChecksum]:
    return [of_folder(Path(folder)) for folder in folders]


def of_folder(folder: Path) -> DataChecksum:
    """Returns a folder's or a file's checksum. Nothing is read again while it has not been touched."""
    if folder.is_file():
        files = [_described(folder.name, folder.stat())]
        folder = folder.parent
    else:
        files = sorted(_list(folder, "", ()))
    listing = xxhash.xxh3_128(os.fsencode(folder) + ascii(READ_BYTES).encode())
    for file in files:
        listing.update(ascii(tuple(file)).encode())
    cached = assets.cache_dir() / "data" / f"{listing.hexdigest()}.json"
    with suppress(OSError, ValueError):
        return DataChecksum.model_validate_json(cached.read_bytes())
    is_settled = all(file.touched_ns < time.time_ns() - SETTLED_NS for file in files)
    checksum = _read(folder, files)
    if is_settled and checksum.bytes > MIB:
        with suppress(HarnessError, OSError):  # It is only read again.
            cached.parent.mkdir(parents=True, exist_ok=True)
            durable.replace(cached, checksum.model_dump_json().encode())
    return checksum


def changes(
    folders: Sequence[str], before: Sequence[DataChecksum], now: Sequence[DataChecksum]
) -> dict[str, tuple[str, str]]:
    """Returns both checksums of each folder that differs. A run that noted none has nothing to compare."""
    return {
        folder: (str(old), str(new))
        for folder, old, new in zip(folders, before, now, strict=False)
        if old != new
    }


def describe(found: dict[str, tuple[str, str]]) -> list[str]:
    """Returns a sentence for each of these changes."""
    sentences = []
    for folder, (before, now) in found.items():
        if before.partition("-")[0] == now.partition("-")[0]:
            sentences.append(
                f"Large files in env.data's {folder} have other dates, so they may have changed. "
                "When you copy such data, keep its dates, as `cp -a` and `rsync -a` do."
            )
        else:
            sentences.append(f"The files in env.data's {folder} have changed, from {before:.8} to {now:.8}.")
    return sentences


def _list(folder: Path, prefix: str, above: tuple[str, ...]) -> Iterator[_File]:
    """Yields the files that an env could read. Runs that are kept among the data are none of it."""
    real = os.path.realpath(folder)
    if real in above or project_files.is_run_folder(folder):
        return
    entries = []
    with suppress(OSError):
        entries = [entry for entry in os.scandir(folder) if entry.name not in project_files.SKIPPED_NAMES]
    for entry in entries:
        with suppress(OSError):
            if entry.is_dir():
                yield from _list(Path(entry), f"{prefix}{entry.name}/", (*above, real))
            elif entry.is_file():
                yield _described(prefix + entry.name, entry.stat())


def _described(name: str, stat: os.stat_result) -> _File:
    return _File(stat.st_size, name, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def _read(folder: Path, files: list[_File]) -> DataChecksum:
    """Returns the checksum of these files, which are given with the smallest first."""
    content = xxhash.xxh3_128()
    times = xxhash.xxh3_128()
    spent_bytes = 0
    for place, file in enumerate(files):
        content.update(ascii((file.name, file.size)).encode())
        spent_bytes += max(file.size, LEAST_BYTES_EACH)
        if spent_bytes <= READ_BYTES:
            pieces = _pieces(folder / file.name, range(0, file.size, MIB), MIB)
        else:
            # Many ways of copying keep only whole seconds.
            times.update(b"%d," % (file.modified_ns // 10**9))
            is_sampled = place >= len(files) - SAMPLED_FILES
            offsets = _sample_offsets(file.size) if is_sampled else []
            pieces = _pieces(folder / file.name, offsets, SAMPLE_BYTES)
        for piece in pieces:
            content.update(piece)
    return DataChecksum(
        files=len(files),
        bytes=sum(file.size for file in files),
        content=content.hexdigest(),
        times=times.hexdigest() if spent_bytes > READ_BYTES else None,
    )


def _sample_offsets(size: int) -> list[int]:
    """Returns places that are spread evenly from the file's start to its end."""
    last = max(0, size - SAMPLE_BYTES)
    return sorted({last * number // (SAMPLES - 1) for number in range(SAMPLES)})


def _pieces(path: Path, offsets: Sequence[int], piece_bytes: int) -> Iterator[bytes]:
    """Yields nothing for a file that cannot be read, since the env cannot read it either."""
    if offsets:
        with suppress(OSError), path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                yield file.read(piece_bytes)
