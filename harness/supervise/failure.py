"""How a worker died, in the terms that the policy and the user need."""

import re
import signal
from dataclasses import dataclass
from typing import Any, Literal

from harness.units import show_bytes

NAMES = {"trainer": "the trainer", "sim": "the simulator's sidecar", "server": "the simulator's server"}
_CUDA_OOM = re.compile(r"CUDA (error: )?out of memory|CU\w+_STATUS_ALLOC_FAILED")

Role = Literal["trainer", "sim", "server"]
Cause = Literal["oom", "cuda_oom", "crash", "hang", "corrupt"]


@dataclass(frozen=True)
class Failure:
    role: Role
    cause: Cause
    step: int
    cap_bytes: int
    detail: str = ""
    rebuilding: bool = False
    rebuilt_steps: int = 0
    eval_episode: int | None = None

    def __str__(self) -> str:
        what = {
            "oom": f"ran out of memory at its cap of {show_bytes(self.cap_bytes)}",
            "cuda_oom": "ran out of GPU memory",
            "crash": "crashed",
            "hang": "hung",
            "corrupt": "read damaged data",
        }[self.cause]
        return f"{NAMES[self.role]} {what}" + (f" ({self.detail})" if self.detail else "")


def cause_of(last_word: dict[str, Any]) -> Cause:
    """For a job that ended on an exception, or with no word."""
    if _CUDA_OOM.search(last_word.get("message", "")):
        return "cuda_oom"
    return "corrupt" if last_word.get("error") == "Damaged" else "crash"


def describe_exit(code: int | None) -> str:
    if code is None:
        return "killed from outside"
    if -code in list(signal.Signals):
        return f"signal {signal.Signals(-code).name}"
    return f"exit code {code}"
