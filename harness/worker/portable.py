"""What makes the libraries under a worker round alike on every x86-64 CPU that has AVX2.

Our kernels do so by themselves. The libraries read these variables once, when they are loaded.
"""

import os
import shlex
import sys

from harness.errors import Refused

VARIABLES = {
    "MKL_CBWR": "COMPATIBLE",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}

may_start_anew = False


def is_possible() -> bool:
    from harness.kernels import library  # The command line imports this module before NumPy.

    return "x86_64_v3" in library.levels()


def variables(is_portable: bool) -> dict[str, str]:
    """Returns the variables to set: none on a CPU that lacks the instructions which they ask for."""
    return VARIABLES if is_portable and is_possible() else {}


def is_in_effect() -> bool:
    return is_possible() and VARIABLES.items() <= os.environ.items()


def take_effect(is_portable: bool) -> None:
    """Starts the command line's process anew with the variables, for a run in this very process."""
    if may_start_anew and variables(is_portable) and not is_in_effect() and os.name != "nt":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | VARIABLES)


def require_in_effect() -> None:
    if not is_possible():
        raise Refused("train.portable=true needs an x86-64 CPU with AVX2, and this is none.")
    if not is_in_effect():
        wanted = " ".join(f"{name}={shlex.quote(value)}" for name, value in VARIABLES.items())
        raise Refused(
            "train.portable=true needs some variables before Python starts, and this run has no supervisor "
            f"to set them. Put this before the command: {wanted}"
        )
