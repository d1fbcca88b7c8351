"""Which images unfinished runs need, so that `clean` spares them, whichever user calls it.

Each user's cache lists that user's runs. A Docker run also leaves a note with its image in the shared
folder until it is done, since other users may not be able to read the run itself.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.errors import HarnessError
from harness.host.claims import shared_folder
from harness.storage import record
from harness.storage.folder import RunFolder
from harness.util.assets import cache_dir


def remember(folder: RunFolder, image_id: str | None) -> None:
    """A run that is forgotten only has its image built again, so a failure here does not stop it."""
    with suppress(OSError):
        _entries().mkdir(parents=True, exist_ok=True)
        (_entries() / _key(folder)).write_bytes(os.fsencode(folder.path))
    if image_id:
        with suppress(OSError):
            shared_folder.make()
            shared_folder.write(_note_of(folder), {"folder": str(folder.path), "image": image_id})


def release_image(folder: RunFolder) -> None:
    shared_folder.remove(_note_of(folder))


def needed_images(more: Iterable[RunFolder]) -> set[str]:
    """Their ids. Raises OSError if the other users' notes cannot be listed."""
    own = (RunFolder(Path(os.fsdecode(entry.read_bytes()))) for entry in _entries().glob("*"))
    runs = [*((folder, None) for folder in (*own, *more)), *_notes().values()]
    return {image for folder, noted in runs for image in _needs(folder, noted) if image}


def drop_notes_of_deleted_runs() -> None:
    for path, (folder, _) in _notes().items():
        with suppress(OSError):
            if not folder.exists():
                shared_folder.remove(path)


def _needs(folder: RunFolder, noted: str | None) -> list[str | None]:
    """The run itself knows best, where it can be read."""
    try:
        if not folder.exists() or (run := record.read(folder)).state == "done":
            return []
    except (OSError, HarnessError):
        return [noted]
    return [noted, run.provenance.latest.get("image")]


def _notes() -> dict[Path, tuple[RunFolder, str]]:
    found = {}
    with suppress(FileNotFoundError):
        for path in shared_folder.location().iterdir():
            match path.match("image-*.json") and shared_folder.read(path):
                case {"folder": str(folder), "image": str(image)}:
                    found[path] = RunFolder(Path(folder)), image
    return found


def _note_of(folder: RunFolder) -> Path:
    """With the user in its name, since another's note on the same path could not be replaced."""
    return shared_folder.location() / f"image-{getattr(os, 'getuid', int)()}-{_key(folder)}.json"


def _key(folder: RunFolder) -> str:
    return hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]


def _entries() -> Path:
    return cache_dir() / "runs"
