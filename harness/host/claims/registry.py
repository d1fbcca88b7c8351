"""Which images unfinished runs need, so that `clean` keeps them, whichever user calls it.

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
    """Lists a run and its image. A failure is ignored, since a forgotten run's image can be built again."""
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
    """Returns the ids of the images that listed runs, and `more` runs, need to go on.

    Raises OSError if the other users' notes cannot be listed.
    """
    own = [RunFolder(Path(os.fsdecode(entry.read_bytes()))) for entry in _entries().glob("*")]
    images = []
    for folder in [*own, *more]:
        images += _needs(folder, None)
    for folder, noted in _notes().values():
        images += _needs(folder, noted)
    return {image for image in images if image}


def drop_notes_of_deleted_runs() -> None:
    for path, (folder, _) in _notes().items():
        with suppress(OSError):
            if not folder.exists():
                shared_folder.remove(path)


def _needs(folder: RunFolder, noted: str | None) -> list[str | None]:
    """Returns the images that a run needs. Where it cannot be read, that is the one in its note."""
    try:
        if not folder.exists():
            return []
        run = record.read(folder)
    except (OSError, HarnessError):
        return [noted]
    if run.state == "done":
        return []
    return [noted, run.provenance.latest.get("image")]


def _notes() -> dict[Path, tuple[RunFolder, str]]:
    """Returns the run and the image of each user's notes, by the note's path."""
    found = {}
    with suppress(FileNotFoundError):
        for path in shared_folder.location().iterdir():
            if not path.match("image-*.json"):
                continue
            match shared_folder.read(path):
                case {"folder": str(folder), "image": str(image)}:
                    found[path] = RunFolder(Path(folder)), image
    return found


def _note_of(folder: RunFolder) -> Path:
    """Returns the path of a run's note. It names the user, since another's note could not be replaced."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    return shared_folder.location() / f"image-{user}-{_key(folder)}.json"


def _key(folder: RunFolder) -> str:
    return hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]


def _entries() -> Path:
    return cache_dir() / "runs"
