"""When a trainer takes a checkpoint, and why."""

import math
import time

from harness.config.schema import Config
from harness.config.values import due
from harness.worker.protocol.link import Link
from harness.worker.protocol.messages import SaveNow

_SAVE_NOW = SaveNow()
LONG_TURN_S = 3.0


class CheckpointTiming:
    def __init__(self, config: Config, link: Link, start_step: int) -> None:
        self._config = config.checkpoint
        self._link = link
        # Steps that the supervisor wants a checkpoint at or just before, after a failure.
        self._wanted = sorted(step for step in link.task.checkpoints_at if step > start_step)
        self._saved_at = time.monotonic()

    @property
    def awaits_failure(self) -> bool:
        """Whether the run has yet to come to a step at which it failed."""
        return bool(self._wanted)

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def reason(self, steps: range, now: float) -> str | None:
        """Returns why a checkpoint is due after these steps, or None. The next turn may take as many."""
        if due(steps, self._config.every_steps):
            return "schedule"
        if 0 < self._config.every_s <= now - self._saved_at:
            return "clock"
        if self._link.take(_SAVE_NOW):
            return "near the memory cap"
        if self._wanted and self._wanted[0] < steps[-1] + len(steps):
            del self._wanted[0]
            return "in case the last failure comes again"
        return None


class LongTurns:
    """Foresees a turn with a long update, so that a stop in it can fall back on the state just before."""

    def __init__(self, start_step: int) -> None:
        self.has_seen_one = False
        self._last = start_step  # at which the last long turn ended
        self._next = 0  # at which the next one may end; 0 if none is foreseen
        self._every_steps = 0
        self._late_steps = 0

    def expect(self, step: int, every_steps: int, late_steps: int) -> None:
        """Expects an update `late_steps` after each multiple of `every_steps`, in place of guessing."""
        self._every_steps = every_steps
        self._late_steps = late_steps
        self._next = self._after(max(step, late_steps))

    def note(self, steps: range, taken_s: float) -> None:
        """Learns from a turn that took these steps, in so much time."""
        end = steps.stop - 1
        is_long = taken_s >= LONG_TURN_S
        self.has_seen_one |= is_long
        if self._every_steps:
            has_updated = steps.start > self._late_steps and self._after(steps.start - 1) <= end
            if has_updated:
                self._next = self._after(end) if is_long else 0
        elif is_long and steps:
            gap = end - self._last
            self._last = end
            self._next = end + gap

    def watched_from(self, step: int, turn_steps: int) -> float:
        """Returns the step from which `is_next` may hold. An expected update's turn takes `turn_steps`."""
        if step >= self._next:
            return math.inf
        return self._next - turn_steps if self._every_steps else step

    def is_next(self, step: int, turn_steps: int) -> bool:
        """Says whether the turn after this step may be long, if it takes `turn_steps`."""
        # A gap that was measured from the start may be one turn too long.
        turns = 1 if self._every_steps else 2
        return step < self._next <= step + turns * turn_steps

    def _after(self, step: int) -> int:
        """Returns the step of the first expected update after this one."""
        return step - (step - self._late_steps) % self._every_steps + self._every_steps
