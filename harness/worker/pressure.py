"""What a job's memory calls for: nothing, a checkpoint while there is time, or its end."""

from dataclasses import dataclass, field
from typing import Literal

from harness.worker.memory import Reading

CHECKPOINT_SHARES = (0.85, 0.95)
NEAR_CAP_SHARE = 0.9
# Close to its cap, a job can evict and reread its own libraries for minutes before the kernel kills it.
STALL_S = 5.0
STALL_FAULTS_PER_S = 20


@dataclass
class Pressure:
    cap_bytes: int
    enforced: bool
    peak_bytes: int = 0
    _warnings: list[float] = field(default_factory=lambda: list(CHECKPOINT_SHARES))
    _near_since: tuple[float, int] | None = None

    def judge(
        self, reading: Reading, now_s: float, spike_bytes: int = 0
    ) -> Literal["checkpoint", "oom"] | None:
        self.peak_bytes = max(self.peak_bytes, reading.used_bytes + spike_bytes)
        share = reading.used_bytes / self.cap_bytes
        if reading.oom_kills or (share > 1 and not self.enforced):
            return "oom"
        if share < NEAR_CAP_SHARE or not self._near_since:
            self._near_since = (now_s, reading.major_faults) if share >= NEAR_CAP_SHARE else None
        elif now_s - self._near_since[0] >= STALL_S:
            if reading.major_faults - self._near_since[1] >= STALL_FAULTS_PER_S * STALL_S:
                return "oom"
            self._near_since = None
        if self._warnings and share >= self._warnings[0]:
            self._warnings = [later for later in self._warnings if later > share]
            return "checkpoint"
        return None
