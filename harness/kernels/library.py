"""Builds the kernels for this CPU, once, and loads them. The compiler comes in the `ziglang` package."""

import ctypes
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__ as features  # type: ignore[import-not-found]

from harness.errors import Refused
from harness.util import assets, durable

CHUNK = 2**14  # numbers in one task of a kernel that takes each by itself
FOLDER = Path(__file__).parent
# Each x86-64 level, with its name and what it needs of a CPU. The widest comes first.
LEVELS = {
    "x86_64_v4": ("AVX-512", ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL")),
    "x86_64_v3": ("AVX2", ("AVX2", "FMA3")),
    "x86_64": ("SSE2", ()),
}
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
FLAGS = [
    "-O3",
    "-shared",
    "-fPIC",
    "-s",
    "-ffreestanding",
    "-ffp-contract=off",  # Only the source says where a multiplication and an addition are fused.
    "-fno-math-errno",
    "-fno-stack-protector",
    f"-DCHUNK={CHUNK}",
]


def levels() -> list[str]:
    """Returns the levels that this CPU can run, with the widest first."""
    if not IS_X86:
        return ["baseline"]
    return [level for level, (_, needs) in LEVELS.items() if all(map(features.get, needs))]


def instructions() -> str:
    """Returns the name of the instruction set that the kernels use here."""
    if not IS_X86:
        return platform.machine()
    name, _ = LEVELS[levels()[0]]
    return name


@cache
def load() -> ctypes.CDLL:
    return ctypes.CDLL(str(build(levels()[0])))


def build(level: str, *more_flags: str, folder: Path | None = None) -> Path:
    """Returns the library for this level, and compiles it if there is none.

    An image has its libraries beside the source. Elsewhere they are in `folder`, or in the cache.
    """
    flags = [*_flags(level), *more_flags]
    name = _file_name(level, flags)
    if (FOLDER / name).exists():
        return FOLDER / name
    path = (folder or assets.cache_dir() / "kernels") / name
    if not path.exists():
        with durable.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch, name)
                _compile(flags, draft)
                durable.sync_files([draft])
                draft.replace(path)
    return path


def _flags(level: str) -> list[str]:
    flags = list(FLAGS)
    if sys.platform != "win32":
        flags.append("-nostdlib")
    flags.append(f"-mcpu={level}")
    if level == "x86_64_v4":
        flags.append("-mprefer-vector-width=512")
    return flags


def _file_name(level: str, flags: list[str]) -> str:
    """Returns a name that changes with the source, the flags, the system and the compiler."""
    inputs = {path.name: path.read_bytes() for path in FOLDER.glob("*.[ch]")}
    how = [flags, sys.platform, platform.machine(), importlib.metadata.version("ziglang")]
    inputs["how"] = repr(how).encode()
    suffix = ".dll" if sys.platform == "win32" else ".so"
    return f"{level}-{assets.digest(inputs)}{suffix}"


def run_compiler(arguments: Sequence[str | Path], cache: Path, failure: str) -> None:
    """Runs the C compiler with its cache in that folder. If it fails, the refusal begins with `failure`."""
    command = [sys.executable, "-m", "ziglang", "cc", *arguments]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(cache))
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        raise Refused(f"{failure}:\n{done.stderr[-1000:]}")


def _compile(flags: list[str], path: Path) -> None:
    sources = sorted(FOLDER.glob("*.c"))
    run_compiler([*flags, *sources, "-o", path], path.parent, "The harness's kernels could not be compiled")


if __name__ == "__main__":  # For an image, which may later run on any CPU of its kind.
    for each in LEVELS if IS_X86 else levels():
        build(each, folder=FOLDER)
