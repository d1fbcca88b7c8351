"""How a worker died, in the terms that the policy and the user need."""

import re
from dataclasses import dataclass
from typing import Literal

from harness.util.units import show_bytes
from harness.worker.protocol.messages import Crashed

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
    raised: bool = False  # an exception ended it
    in_env: bool = False
    rebuilding: bool = False
    rebuilt_steps: int = 0
    eval_episode: int | None = None
    excerpt: str = ""  # the user's part of its traceback, and its last output
    place: str = ""  # of a server or its sidecar, where a run has several: "runner 2", or "evaluation"

    def __str__(self) -> str:
        what = {
            "oom": f"ran out of memory at its cap of {show_bytes(self.cap_bytes)}",
            "cuda_oom": "ran out of GPU memory",
            "crash": "crashed",
            "hang": "hung",
            "corrupt": "read damaged data",
        }[self.cause]
        whose = f" for {self.place}" if self.place else ""
        text = f"{NAMES[self.role]}{whose} {what}"
        if self.detail:
            text += f" ({self.detail})"
        return text

    def with_evidence(self, summary: str, log: object) -> str:
        """Returns the summary, followed by the excerpt and the place of the whole log."""
        return "\n".join(filter(None, [summary, self.excerpt, f"The whole log is {log}"]))


def cause_of(crash: Crashed) -> Cause:
    """Returns the cause of death of work that ended on an exception."""
    if _CUDA_OOM.search(crash.message):
        return "cuda_oom"
    if crash.error in ("Damaged", "Unreadable"):
        return "corrupt"
    return "crash"
