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
        self._stats: dict[Path, tuple[int, int]] | None = None
        self._digests: dict[Path, bytes] = {}

    def has_changed(self) -> bool:
        """Since the last call. A file that is written again with the same bytes is no change."""
        before, self._stats = self._stats, self._list()
        if before is None:
            return False
        changed = self._stats.keys() != before.keys()
        for path in (path for path, stat in self._stats.items() if stat != before.get(path)):
            with suppress(OSError), path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
                changed, self._digests[path] = changed or digest != self._digests.get(path), digest
        return changed

    def _list(self) -> dict[Path, tuple[int, int]]:
        found = {}
        for path in self._path.rglob("*"):
            with suppress(OSError):
                if path.is_file() and not any(fnmatch(path.name, pattern) for pattern in LOGS):
                    found[path] = (stat := path.stat()).st_size, stat.st_mtime_ns
        return found
