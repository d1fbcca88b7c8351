"""When a trainer takes a checkpoint, and why."""

import time

from harness.config.schema import Config
from harness.config.values import due
from harness.worker.protocol.link import Link
from harness.worker.protocol.messages import SaveNow

_SAVE_NOW = SaveNow()
LONG_TURN_S = 3.0


class CheckpointTiming:
    def __init__(self, config: Config, link: Link, start_step: int) -> None:
        self._config, self._link = config.checkpoint, link
        # Steps that the supervisor wants a checkpoint at or just before, after a failure.
        self._wanted = sorted(step for step in link.task.checkpoints_at if step > start_step)
        self._saved_at = time.monotonic()

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def reason(self, steps: range, now: float) -> str | None:
        """For a checkpoint after these steps, taking it that the next come in as many."""
        if due(steps, self._config.every_steps):
            return "schedule"
        if 0 < self._config.every_s <= now - self._saved_at:
            return "clock"
        if self._link.take(_SAVE_NOW):
            return "near the memory cap"
        if self._wanted and self._wanted[0] < steps[-1] + len(steps):
            del self._wanted[0]
            return "before the last failure"
        return None


class LongTurns:
    """Foresees a turn with a long update, so that a stop in it can fall back on the state just before."""

    def __init__(self, start_step: int) -> None:
        self.has_seen_one = False
        self._last, self._next = start_step, 0  # the steps that the last one ended at, and the next may
        self._every_steps = self._late_steps = 0

    def expect(self, step: int, every_steps: int, late_steps: int) -> None:
        """For code that knows when it updates: `late_steps` after each multiple of `every_steps`."""
        self._every_steps, self._late_steps = every_steps, late_steps
        self._next = self._after(max(step, late_steps))

    def note(self, steps: range, taken_s: float) -> None:
        end, is_long = steps.stop - 1, taken_s >= LONG_TURN_S
        self.has_seen_one |= is_long
        if self._every_steps:
            if steps.start > self._late_steps and self._after(steps.start - 1) <= end:
                self._next = self._after(end) * is_long
        elif is_long and steps:
            self._last, self._next = end, 2 * end - self._last

    def is_next(self, step: int, turn_steps: int) -> bool:
        """A gap that was measured from the start may be one turn too long."""
        return step < self._next <= step + turn_steps * (1 if self._every_steps else 2)

    def _after(self, step: int) -> int:
        return step - (step - self._late_steps) % self._every_steps + self._every_steps
