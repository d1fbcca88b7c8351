"""env.variables and env.secrets: the environment variables that a run's own code gets."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from harness.errors import Refused
from harness.util.secret_values import NAMES_VARIABLE

_THREADS = "the harness sets it. Use train.threads"
_PORTABLE = "the harness sets it. Use train.portable"
_RESULT = "the harness sets it, since a run's result or its plan depends on it"
# The names that a run may not set, as patterns, each with the reason.
RESERVED = {
    "(OMP|MKL|OPENBLAS)_NUM_THREADS": _THREADS,
    "MKL_CBWR|ATEN_CPU_CAPABILITY|ONEDNN_MAX_CPU_ISA|OPENBLAS_CORETYPE|NPY_DISABLE_CPU_FEATURES": _PORTABLE,
    "CUDA_VISIBLE_DEVICES": "the harness sets it. Use budget.gpus, and set the variable in your shell",
    "PYTHONPATH|PYTHONHOME": "the harness sets it. Your own modules come from env.code and env.pip",
    "PYTHON(HASHSEED|UNBUFFERED|UTF8)|GLIBC_TUNABLES": _RESULT,
    "CUBLAS_WORKSPACE_CONFIG|TORCH_DISABLE_NATIVE_JIT": _RESULT,
    "MALLOC_(MMAP_THRESHOLD_|TRIM_THRESHOLD_|ARENA_MAX)": _RESULT,
    "HARNESS_.*|RAY_.*": "such names are the harness's own",
}


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("must be a variable's name, such as SIM_KEY, with no value and no $")
    for pattern, reason in RESERVED.items():
        if re.fullmatch(pattern, name):
            raise ValueError(f"cannot have {name}: {reason}")
    return name


def _as_texts(given: Any) -> Any:
    """Turns YAML's numbers and flags into text, and drops a variable that is null."""
    if not isinstance(given, dict):
        return given
    texts = {}
    for name, value in given.items():
        _checked_name(str(name))
        if isinstance(value, bool | int | float):
            texts[name] = str(value).lower()
        elif isinstance(value, str) and "\0" in value:
            raise ValueError(f"cannot have a zero byte in {name}")
        elif value is not None:
            texts[name] = value
    return texts


Name = Annotated[str, AfterValidator(_checked_name)]
Variables = Annotated[dict[str, str], BeforeValidator(_as_texts)]


def read_secrets(names: list[str]) -> dict[str, str]:
    """Returns their values from this process's environment. Raises Refused if one is not set."""
    missing = [name for name in names if not os.environ.get(name)]
    if missing:
        raise Refused(
            f"env.secrets names {', '.join(missing)}, which this environment does not have. A secret is "
            f"never stored, so set it before each command, as in: export {missing[0]}=..."
        )
    return {name: os.environ[name] for name in names}


def for_worker(variables: dict[str, str], secret_names: list[str]) -> dict[str, str]:
    """Returns all that env.variables and env.secrets add to a worker's environment."""
    if not secret_names:
        return variables
    return variables | read_secrets(secret_names) | {NAMES_VARIABLE: ",".join(secret_names)}
