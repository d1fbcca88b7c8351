"""The files that a run is given at its start and never changes: the env's code, and weights to start from."""

import hashlib

from harness import durable
from harness.errors import Corrupt
from harness.runs.folder import Folder

Inputs = dict[str, bytes]  # by their names in the run folder


def checksums(inputs: Inputs) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in inputs.items()}


def write(folder: Folder, inputs: Inputs) -> None:
    for name, content in inputs.items():
        durable.write(folder.path / name, content)


def read(folder: Folder, expected: dict[str, str]) -> Inputs:
    paths = [path for path in (folder.code, folder.start_weights) if path.name in expected and path.is_file()]
    found = checksums(inputs := {path.name: path.read_bytes() for path in paths})
    for name in expected:
        if found.get(name) != expected[name]:
            raise Corrupt(f"{folder.path / name}, which the run was started with, is missing or damaged.")
    return inputs
