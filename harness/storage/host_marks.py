"""A file that names the machine which owns a run, on storage whose locks other machines do not see."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from harness.errors import Refused
from harness.storage.folder import Folder
from harness.util import durable, filesystems


@contextmanager
def held(folder: Folder) -> Iterator[None]:
    """Keeps other machines out while the caller holds the owner's lock. On other storage it does nothing."""
    option = filesystems.unshared_locks(folder.path)
    if not option:
        yield
        return
    mark = folder.owner_lock.with_suffix(".host")
    host = socket.gethostname()
    with durable.writing(mark):
        with suppress(FileExistsError), mark.open("x", encoding="utf-8") as file:
            file.write(host)
        owner = mark.read_text("utf-8")
    if owner != host:
        raise Refused(
            f"{folder.path} was opened on {owner or 'another machine'}, and storage that is mounted with "
            f"{option} cannot tell whether it is still in use there. Run the command on that machine. "
            f"If nothing is running there, delete {mark}."
        )
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)
