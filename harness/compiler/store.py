"""The folder in which a run keeps its programs. It holds sealed bytes, and imports no torch.

A program tells the kernels where to write, so one from anybody else must never run. Each file begins with
an HMAC, whose key is not in the run's folder. A file that fails it is as good as missing.
"""

import hmac
import os
import zlib
from contextlib import suppress
from pathlib import Path

from harness.errors import WriteFailed
from harness.util import durable
from harness.util.units import round_up

SEAL_BYTES = 32
BLOCK_BYTES = 4096

_current: "Store | None" = None


class Store:
    """Each file is named by a running number, and by the topic under which it is looked for."""

    def __init__(self, folder: Path, key: bytes, most_bytes: int) -> None:
        self.process = os.getpid()
        self._folder = folder
        self._key = key
        self._most_bytes = most_bytes

    def read(self, topic: str) -> list[bytes]:
        """Returns the contents of this topic's sound files, with the newest first."""
        found = []
        for path in sorted(self._folder.glob(f"*-{topic}"), reverse=True):
            with suppress(OSError):
                if not path.is_file():
                    continue
                with path.open("rb") as file:
                    seal = file.read(SEAL_BYTES)
                    packed = file.read(self._most_bytes)
                if hmac.compare_digest(seal, self._seal(topic, packed)):
                    found.append(zlib.decompress(packed))
        return found

    def write(self, topic: str, content: bytes) -> bool:
        """Adds a file in the place of the oldest ones that it has to, and says whether that could be done."""
        packed = zlib.compress(content)
        room = self._most_bytes - round_up(SEAL_BYTES + len(packed), BLOCK_BYTES)
        if room < 0 or self._folder.is_symlink():  # No file outside the run may be deleted.
            return False
        try:
            self._folder.mkdir(exist_ok=True)
            number = self._make_room(room)
            durable.replace(self._folder / f"{number:09d}-{topic}", self._seal(topic, packed) + packed)
        except (OSError, WriteFailed):
            return False
        return True

    def _make_room(self, room: int) -> int:
        """Keeps the newest files that fit, deletes all others and any draft, and returns the next number."""
        last = 0
        for path in sorted(self._folder.iterdir(), reverse=True):
            number = path.name.partition("-")[0]
            if number.isdecimal() and not path.suffix:
                last = max(last, int(number))
                room -= round_up(path.lstat().st_size, BLOCK_BYTES)
                if room >= 0:
                    continue
            path.unlink()
        return last + 1

    def _seal(self, topic: str, packed: bytes) -> bytes:
        return hmac.digest(self._key, topic.encode() + packed, "sha256")


def use(store: Store | None) -> None:
    """Makes this the store of all compiled functions in this process."""
    global _current
    _current = store


def current() -> Store | None:
    """Returns the store, unless this process is a fork of the one that may write to the run."""
    return _current if _current and _current.process == os.getpid() else None
