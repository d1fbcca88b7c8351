"""Whether a script has changed its working folder, which is all that shows its progress."""

import hashlib
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

# A script that gets nowhere writes these too.
LOGS = ("*.log", "*.pyc", "events.out.tfevents.*", "core", "core.*")


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stats = self._list()
        self._digests: dict[Path, bytes] = {}

    def has_changed(self) -> bool:
        """Says whether a file has changed since the last look. Writing the same bytes again is no change."""
        before = self._stats
        self._stats = self._list()
        changed = self._stats.keys() != before.keys()
        for path, stat in self._stats.items():
            if stat == before.get(path):
                continue
            with suppress(OSError), path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
                if digest != self._digests.get(path):
                    changed = True
                self._digests[path] = digest
        return changed

    def _list(self) -> dict[Path, tuple[int, int]]:
        """Returns the size and the time of each file that is no log."""
        found = {}
        for path in self._path.rglob("*"):
            with suppress(OSError):
                if path.is_file() and not any(fnmatch(path.name, pattern) for pattern in LOGS):
                    stat = path.stat()
                    found[path] = (stat.st_size, stat.st_mtime_ns)
        return found
