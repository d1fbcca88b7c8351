"""Who is working on a run. The system drops a lock when its holder dies, so none goes stale.

The supervisor holds the owner's lock and the trainer the writer's. They differ for the moment in which
a trainer that has lost its supervisor writes its last checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from harness import durable
from harness.errors import Refused
from harness.runs.folder import RunFolder

# Long enough to outlast a `status` that is trying the lock.
OWNER_WAIT_S = 1.0


@contextmanager
def own(folder: RunFolder) -> Iterator[None]:
    busy = f"{folder.path} is in use by another process. `python -m harness stop {folder.path}` ends a run."
    with _hold(folder.owner_lock, OWNER_WAIT_S, busy):
        yield


@contextmanager
def write(folder: RunFolder, wait_s: float) -> Iterator[None]:
    with _hold(folder.writer_lock, wait_s, f"An earlier trainer is still writing to {folder.path}."):
        yield


def is_owned(folder: RunFolder) -> bool:
    if not folder.owner_lock.exists():
        return False
    try:
        with FileLock(folder.owner_lock, timeout=0.1):
            return False
    except Timeout:
        return True


@contextmanager
def _hold(path: Path, wait_s: float, busy: str) -> Iterator[None]:
    lock = FileLock(path, timeout=wait_s)
    with durable.writing(path):
        try:
            lock.acquire()
        except Timeout:
            raise Refused(busy) from None
    try:
        yield
    finally:
        lock.release()
