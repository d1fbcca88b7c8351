"""A checksum in an exported dataset's notes, which tells later whether anybody has changed the dataset."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from harness.data.sources import HDF5_FILE, METADATA, OURS
from harness.util import durable
from harness.util.units import MIB

SEAL = "seal"


def add(folder: Path) -> None:
    """Notes the checksum of the dataset that an export has just written to this folder."""
    path = folder / "data" / METADATA
    metadata = json.loads(path.read_bytes())
    metadata[OURS][SEAL] = _checksum(folder, metadata)
    durable.replace(path, json.dumps(metadata).encode())


def is_unbroken(folder: Path) -> bool:
    """Says whether the folder holds an export as it was written, and nothing else."""
    with suppress(AttributeError, LookupError, OSError, TypeError, ValueError):
        if _names(folder) != {"data"} or _names(folder / "data") != {HDF5_FILE, METADATA}:
            return False
        metadata = json.loads((folder / "data" / METADATA).read_bytes())
        noted = metadata[OURS].pop(SEAL)
        return noted == _checksum(folder, metadata)
    return False


def _names(folder: Path) -> set[str]:
    return {each.name for each in folder.iterdir()}


def _checksum(folder: Path, metadata: dict[str, Any]) -> str:
    digest = xxhash.xxh3_128(json.dumps(metadata, sort_keys=True).encode())
    with (folder / "data" / HDF5_FILE).open("rb") as file:
        for content in iter(lambda: file.read(MIB), b""):
            digest.update(content)
    return f"xxh3:{digest.hexdigest()}"
