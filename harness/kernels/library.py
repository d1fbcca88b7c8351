"""Builds the kernels for this CPU, once, and loads them. The compiler comes in the `ziglang` package."""

import ctypes
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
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
FLAGS = ["-O3", "-shared", "-fPIC", "-s", "-ffreestanding", "-ffp-contract=off", "-fno-math-errno"]
FLAGS += ["-fno-stack-protector", f"-DCHUNK={CHUNK}", *["-nostdlib"] * (sys.platform != "win32")]


def levels() -> list[str]:
    """Those that this CPU can run."""
    found = [level for level, (_, needs) in LEVELS.items() if all(map(features.get, needs))]
    return found if IS_X86 else ["baseline"]


def instructions() -> str:
    return LEVELS[levels()[0]][0] if IS_X86 else platform.machine()


@cache
def load() -> ctypes.CDLL:
    return ctypes.CDLL(str(build(levels()[0])))


def build(level: str, *more_flags: str, folder: Path | None = None) -> Path:
    """An image has its libraries beside the source. Elsewhere they are in the cache."""
    flags = [*FLAGS, f"-mcpu={level}", *["-mprefer-vector-width=512"] * (level == "x86_64_v4"), *more_flags]
    inputs = {path.name: path.read_bytes() for path in FOLDER.glob("*.[ch]")}
    inputs["how"] = repr(
        [flags, sys.platform, platform.machine(), importlib.metadata.version("ziglang")]
    ).encode()
    name = f"{level}-{assets.digest(inputs)}{'.dll' if sys.platform == 'win32' else '.so'}"
    path = FOLDER / name if (FOLDER / name).exists() else (folder or assets.cache_dir() / "kernels") / name
    if not path.exists():
        with durable.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                _compile(flags, made := Path(scratch, name))
                durable.sync_files([made])
                made.replace(path)
    return path


def _compile(flags: list[str], path: Path) -> None:
    command = [sys.executable, "-m", "ziglang", "cc", *flags, *map(str, sorted(FOLDER.glob("*.c")))]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(path.parent))
    done = subprocess.run([*command, "-o", path], env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        raise Refused(f"The harness's kernels could not be compiled:\n{done.stderr[-1000:]}")


if __name__ == "__main__":  # For an image, which may later run on any CPU of its kind.
    for each in LEVELS if IS_X86 else levels():
        build(each, folder=FOLDER)
