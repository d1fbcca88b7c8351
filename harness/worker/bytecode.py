"""One file in an image that holds the bytecode of all that a worker imports at its start.

Finding and reading each of 2,700 modules takes several calls to the image's file system. Those are slow where
it runs in user space, as for rootless Podman and Apptainer. As a program, this module writes the file.
"""

import importlib
import json
import marshal
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

FILE = Path(__file__).with_name(f"bytecode.{sys.implementation.cache_tag}")
# The file is the index's size, the index as JSON, and then each module's code.
INDEX_SIZE = struct.Struct("<Q")
ROLES = ("training", "probe", "evaluate", "sidecar")
AGENTS = ("Dqn", "Ppo", "Sac", "Td3", "Td7")


@contextmanager
def used(file: Path = FILE) -> Iterator[None]:
    """Takes modules from the file, if there is one. No code of the user's may be on the path meanwhile."""
    if not file.exists():
        yield
        return
    descriptor = os.open(file, os.O_RDONLY)
    finder = _Finder(descriptor)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        os.close(descriptor)


def write(file: Path = FILE) -> None:
    """Writes the file, with each module that this process has imported from its source."""
    index = {}
    codes = bytearray()
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        if spec and spec.name == name and type(spec.loader) is SourceFileLoader:
            code = marshal.dumps(spec.loader.get_code(name))
            index[name] = [spec.origin, len(codes), len(code)]
            codes += code
    text = json.dumps(index).encode()
    file.write_bytes(INDEX_SIZE.pack(len(text)) + text + codes)


class _Finder(MetaPathFinder):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        (size,) = INDEX_SIZE.unpack(os.pread(descriptor, INDEX_SIZE.size, 0))
        self._index = json.loads(os.pread(descriptor, size, INDEX_SIZE.size))
        self._codes_at = INDEX_SIZE.size + size

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._index:
            return None
        origin, offset, size = self._index[fullname]
        folder = origin.removesuffix("/__init__.py").rpartition("/")[0]
        if folder not in (sys.path if path is None else path):
            return None
        code = os.pread(self._descriptor, size, self._codes_at + offset)
        return spec_from_file_location(fullname, origin, loader=_Loader(fullname, origin, code))


class _Loader(SourceFileLoader):
    """The usual loader, but for where it first gets the code."""

    def __init__(self, fullname: str, path: str, code: bytes) -> None:
        super().__init__(fullname, path)
        self._code = code

    def get_code(self, fullname: str) -> CodeType | None:
        if not self._code:
            return super().get_code(fullname)
        code: CodeType = marshal.loads(self._code)
        self._code = b""
        return code


if __name__ == "__main__":
    for each in ("main", *(f"roles.{role}" for role in ROLES), "roles.ahead"):
        importlib.import_module(f"harness.worker.{each}")
    importlib.import_module("harness.rl.loop")
    for each in AGENTS:
        getattr(importlib.import_module("harness.agents"), each)
    write()
