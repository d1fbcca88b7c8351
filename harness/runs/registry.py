"""Where this user's runs are, so that `clean` knows which images are still needed."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.assets import cache_dir
from harness.runs.folder import RunFolder


def remember(folder: RunFolder) -> None:
    path = os.fsencode(folder.path)
    with suppress(OSError):  # A forgotten run only has its image built again.
        _entries().mkdir(parents=True, exist_ok=True)
        (_entries() / hashlib.sha256(path).hexdigest()[:16]).write_bytes(path)


def known() -> Iterator[RunFolder]:
    for entry in sorted(_entries().glob("*")):
        if (folder := RunFolder(Path(os.fsdecode(entry.read_bytes())))).exists():
            yield folder


def _entries() -> Path:
    return cache_dir() / "runs"
