"""The files that a run is given at its start and never changes: the env's code, and weights to start from."""

import hashlib
from pathlib import Path

from harness.errors import Corrupt
from harness.storage.archive import code_archive
from harness.storage.folder import CODE, Folder
from harness.util import durable

Inputs = dict[str, bytes]  # by their names in the run folder


def checksums(inputs: Inputs) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in inputs.items()}


def write(folder: Folder, inputs: Inputs) -> None:
    for name, content in inputs.items():
        if name == CODE:
            write_code(folder.code, content)
        else:
            durable.write(folder.path / name, content)


def write_code(path: Path, archive: bytes) -> None:
    """Writes an archive, which is closed to others if one of its files was."""
    draft = path.with_name(f"{path.name}.tmp")
    with durable.writing(path):
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if code_archive.holds_private_file(archive) else 0o666)
    durable.write(draft, archive)
    durable.rename(draft, path)


def read(folder: Folder, expected: dict[str, str]) -> Inputs:
    paths = [path for path in (folder.code, folder.start_weights) if path.name in expected and path.is_file()]
    inputs = {path.name: path.read_bytes() for path in paths}
    found = checksums(inputs)
    for name in expected:
        if found.get(name) != expected[name]:
            raise Corrupt(f"{folder.path / name}, which the run was started with, is missing or damaged.")
    return inputs
