"""Compiles a written C file, and plays it. The compiler comes in the `ziglang` package."""

import ctypes
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from harness.errors import Refused
from harness.kernels.library import run_compiler
from harness.rl.c_export.function import FAILURES
from harness.rl.c_export.source import NAME, Signature
from harness.rl.export_check import Arrays, Play

FLAGS = ["-std=c99", "-O2", "-g0", "-fPIC", "-ffp-contract=off", "-fno-stack-protector"]
NOT_COMPILED = "The policy's C could not be compiled for its check"


def read(path: Path, signature: Signature) -> Play:
    """Returns a function that plays the file, on batches of one."""
    act = getattr(_load(path), NAME)

    def play(inputs: Arrays) -> Arrays:
        given = []
        for values, array in zip(inputs, signature.inputs.values(), strict=True):
            given.append(np.ascontiguousarray(values, _numpy_type(array.dtype)).reshape(array.shape))
        outputs = [np.zeros(array.shape, _numpy_type(array.dtype)) for array in signature.outputs.values()]
        status = act(*(ctypes.c_void_p(each.ctypes.data) for each in (*given, *outputs)))
        if status:
            raise Refused(f"The policy in C gave no action at a step of its check, since {FAILURES[status]}.")
        return outputs

    return play


def _numpy_type(dtype: torch.dtype) -> np.dtype:
    return np.dtype("float32" if dtype == torch.float16 else str(dtype).removeprefix("torch."))


def _load(path: Path) -> ctypes.CDLL:
    # Windows cannot delete a library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        compiled = Path(scratch, "policy.o")
        library = Path(scratch, "policy.dll" if sys.platform == "win32" else "policy.so")
        run_compiler([*FLAGS, "-c", "-x", "c", path, "-o", compiled], Path(scratch), NOT_COMPILED)
        linking = ["-shared", "-s"]
        if sys.platform == "linux":
            # Python has the math library loaded, and zig takes seconds to make its own.
            linking.append("-nostdlib")
        run_compiler([*linking, compiled, "-o", library], Path(scratch), NOT_COMPILED)
        return ctypes.CDLL(str(library))
