"""When a trainer takes a checkpoint, and why."""

from harness.config.schema import Config
from harness.config.values import due
from harness.worker.link import Link
from harness.worker.messages import SaveNow

_SAVE_NOW = SaveNow()


class CheckpointTiming:
    def __init__(self, config: Config, link: Link, start_step: int) -> None:
        self._every_steps, self._link = config.checkpoint.every_steps, link
        # Steps that the supervisor wants a checkpoint at or just before, after a failure.
        self._wanted = sorted(step for step in link.task.checkpoints_at if step > start_step)

    def reason(self, steps: range) -> str | None:
        """For a checkpoint after these steps, taking it that the next come in as many."""
        if due(steps, self._every_steps):
            return "schedule"
        if self._link.take(_SAVE_NOW):
            return "near the memory cap"
        if self._wanted and self._wanted[0] < steps[-1] + len(steps):
            del self._wanted[0]
            return "before the last failure"
        return None
