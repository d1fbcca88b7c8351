"""Compiles exported C as a careful user would."""

import os
import shutil
import subprocess
import sys

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Wdouble-promotion", "-Werror"]
ZIG = [sys.executable, "-m", "ziglang", "cc"]
COMPILERS = [ZIG]
if shutil.which("gcc"):
    COMPILERS.append(["gcc", "-Wstack-usage=512"])


def run_compiler(compiler, folder, *arguments):
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "zig"))
    command = [*compiler, *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True, text=True)


def require_no_warning(path):
    for compiler in COMPILERS:
        done = run_compiler(compiler, path.parent, *STRICT, "-O0", "-c", path, "-o", "strict.o")
        assert done.returncode == 0, done.stderr[:3000]


def output_of_program(folder, *arguments):
    """Builds a program, with the last of the compilers, and returns what it prints."""
    done = run_compiler(COMPILERS[-1], folder, *STRICT, "-O2", *arguments, "-lm", "-o", "program.exe")
    assert done.returncode == 0, done.stderr[:3000]
    return subprocess.run([folder / "program.exe"], check=True, capture_output=True, text=True).stdout
