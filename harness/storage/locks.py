"""Who is working on a run. The system drops a lock when its holder dies, so none goes stale.

The supervisor holds the owner's lock and the trainer the writer's. They differ for the moment in which
a trainer that has lost its supervisor writes its last checkpoint.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from harness.errors import Refused, WriteFailed
from harness.storage import host_marks
from harness.storage.folder import Folder
from harness.util import durable

# Long enough to outlast a `status` that is trying the lock.
OWNER_WAIT_S = 1.0
# Time for a trainer that lost its supervisor to write its last checkpoint.
LAST_CHECKPOINT_WAIT_S = 45.0


@contextmanager
def own(folder: Folder) -> Iterator[None]:
    busy = f"{folder.path} is in use by another process. `python -m harness stop {folder.path}` ends a run."
    with hold(folder.owner_lock, OWNER_WAIT_S, busy), host_marks.held(folder):
        yield


@contextmanager
def write(folder: Folder) -> Iterator[None]:
    busy = f"An earlier trainer is still writing to {folder.path}."
    with hold(folder.writer_lock, LAST_CHECKPOINT_WAIT_S, busy):
        yield


@contextmanager
def reading(folder: Folder) -> Iterator[None]:
    """Keeps the run's files still. An archived, read-only run needs no lock."""
    with ExitStack() as held:
        with suppress(WriteFailed):
            held.enter_context(own(folder))
            held.enter_context(write(folder))
        yield


def is_owned(folder: Folder) -> bool:
    return is_held(folder.owner_lock)


def is_written(folder: Folder) -> bool:
    return is_held(folder.writer_lock)


def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0.1):
            return False
    except Timeout:
        return True
    except OSError:  # On a read-only disk, or in another user's run.
        if sys.platform == "win32":
            raise
        import fcntl

        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


@contextmanager
def hold(path: Path, wait_s: float, busy: str) -> Iterator[None]:
    """Holds the lock. Raises Refused, with the message `busy`, if it is not free in time."""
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
