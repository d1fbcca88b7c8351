"""What the level of a worker's memory calls for: a checkpoint, its end, or fewer readings."""

from typing import Literal

from harness.worker.keeper.memory import Reading

CHECKPOINT_SHARES = (0.85, 0.95)  # of the cap. Each asks for one checkpoint.
NEAR_CAP_SHARE = 0.9
# Close to its cap, a process can evict and reread its own libraries for minutes before the kernel kills it.
STALL_S = 5.0
STALL_FAULTS_PER_S = 20
# Under an enforced cap, a level that is this low and has moved so little for so long is read less often.
CALM_SHARE = 0.75
CALM_BYTES = 8 * 2**20
CALM_S = 1.0


class Pressure:
    def __init__(self, cap_bytes: int, enforced: bool) -> None:
        self.cap_bytes = cap_bytes
        self.peak_bytes = 0
        self.is_calm = False
        self._enforced = enforced
        self._checkpoint_shares = list(CHECKPOINT_SHARES)
        # Where the level has stood, and since when.
        self._level_bytes: int | None = None
        self._level_since_s = 0.0
        # When the present stretch near the cap began, and the major faults until then.
        self._near_since_s: float | None = None
        self._faults_before = 0

    def judge(
        self, reading: Reading, now_s: float, spike_bytes: int = 0
    ) -> Literal["checkpoint", "oom"] | None:
        """Takes in a reading, and returns what the keeper must do about it."""
        self.peak_bytes = max(self.peak_bytes, reading.used_bytes + spike_bytes)
        share = reading.used_bytes / self.cap_bytes
        if self._level_bytes is None or abs(reading.used_bytes - self._level_bytes) > CALM_BYTES:
            self._level_bytes = reading.used_bytes
            self._level_since_s = now_s
        self.is_calm = self._enforced and share < CALM_SHARE and now_s - self._level_since_s >= CALM_S

        if reading.oom_kills or share > 1:  # Slurm cannot lower a step's limit, so that is watched too.
            return "oom"
        if self._is_stalled(reading, share, now_s):
            return "oom"
        if self._checkpoint_shares and share >= self._checkpoint_shares[0]:
            self._checkpoint_shares = [later for later in self._checkpoint_shares if later > share]
            return "checkpoint"
        return None

    def _is_stalled(self, reading: Reading, share: float, now_s: float) -> bool:
        """Says whether it has spent a whole stretch near the cap rereading its pages."""
        if share < NEAR_CAP_SHARE:
            self._near_since_s = None
        elif self._near_since_s is None:
            self._near_since_s = now_s
            self._faults_before = reading.major_faults
        elif now_s - self._near_since_s >= STALL_S:
            if reading.major_faults - self._faults_before >= STALL_FAULTS_PER_S * STALL_S:
                return True
            self._near_since_s = None
        return False
