"""What makes the libraries under a worker round alike on every x86-64 CPU that has AVX2.

Our kernels do so by themselves. The libraries read these variables once, when they are loaded.
"""

import os
import shlex

from harness.errors import Refused
from harness.kernels import library

VARIABLES = {
    "MKL_CBWR": "COMPATIBLE",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def is_possible() -> bool:
    return "x86_64_v3" in library.levels()


def require_in_effect() -> None:
    if not is_possible():
        raise Refused("train.portable=true needs an x86-64 CPU with AVX2, and this is none.")
    if not VARIABLES.items() <= os.environ.items():
        wanted = " ".join(f"{name}={shlex.quote(value)}" for name, value in VARIABLES.items())
        raise Refused(
            "train.portable=true needs some variables before Python starts, and this run has no supervisor "
            f"to set them. Put this before the command: {wanted}"
        )
