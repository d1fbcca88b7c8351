"""Writes that survive a kill or a power cut: a file is the old one or the new one, never a part."""

import os
import sys
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential

from harness.errors import WriteFailed

SYNCED_AT_ONCE = 8


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's error into one that names the file."""
    try:
        yield
    except OSError as error:
        raise WriteFailed(f"Cannot write {path}: {error.strerror or error}.") from error


def write(path: Path, *pieces: bytes | memoryview) -> None:
    """Writes and syncs a file that nothing reads yet."""
    with writing(path), path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        _sync(file.fileno())


def append(path: Path, content: bytes | memoryview) -> None:
    with writing(path), path.open("ab") as file:
        file.write(content)


def write_at(path: Path, offset: int, content: memoryview) -> int:
    """Writes at an offset, and returns the size that the file had, which is 0 if it was not there."""
    with (
        writing(path),
        open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)) as file,
    ):
        size = file.seek(0, os.SEEK_END)
        file.seek(offset)
        file.write(content)
    return size


def replace(path: Path, content: bytes) -> None:
    draft = path.with_name(path.name + ".tmp")
    write(draft, content)
    rename(draft, path)


def replace_from_reserve(path: Path, content: bytes, reserve: Path) -> None:
    """Replaces a file on a full disk: the content takes over a larger file's blocks, and frees the rest."""
    with writing(path), reserve.open("r+b") as file:
        file.write(content)
        file.truncate()
        _sync(file.fileno())
    rename(reserve, path)


def rename(source: Path, target: Path) -> None:
    with writing(target):
        _rename(source, target)
    sync_folder(target.parent)


def sync_file(path: Path) -> None:
    with writing(path), path.open("ab") as file:
        _sync(file.fileno())


def sync_files(paths: Collection[Path]) -> None:
    """Syncs files side by side, so that the file system can serve them with one commit."""
    if len(paths) > 1 and threading.main_thread().is_alive():  # A script's exit handler can start no thread.
        with ThreadPoolExecutor(SYNCED_AT_ONCE) as beside:
            list(beside.map(sync_file, paths))
    else:
        for path in paths:
            sync_file(path)


def sync_folder(path: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder, and NTFS journals its entries.
        return
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # There fsync stops at the drive's cache. Network storage has only that.
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


@retry(
    retry=retry_if_exception_type(PermissionError),
    wait=wait_exponential(0.02, max=1),
    stop=stop_after_delay(10),
    reraise=True,
)
def _rename(source: Path, target: Path) -> None:
    """Renames, with retries: Windows denies it while a virus scanner, indexer or reader has the file open."""
    source.replace(target)
