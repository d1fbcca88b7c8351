"""A restart, rehearsed in the probe: one process goes on past its checkpoint and leaves a dense trail, and a
second one starts from that checkpoint and is held against the trail."""

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.job.core import Job

AFTER = "after"
MOST_TURNS, ENOUGH_S, LIMIT_S = 1200, 1.0, 15.0


class Rehearsal:
    def __init__(self, run: "Job") -> None:
        self._run, self.has_begun, self.most_turns = run, run.link.task.rehearsal == AFTER, MOST_TURNS
        self._began, self._turns, self._rounds = 0.0, 0, 0

    def begin(self, rounds: int, *, wants_update: bool) -> None:
        """`rounds` counts the turns that had an update."""
        self._run.trail.erase()
        self.has_begun = self._run.trail.is_dense = True
        self._began, self._rounds = time.monotonic(), rounds if wants_update else -1

    def is_done(self, rounds: int) -> bool:
        """Asked before each turn. Where there are updates, the stretch holds one."""
        run = self._run
        if run.is_resumed:
            return bool(run.inexact_reasons) or not run.trail.is_behind
        self._turns, taken_s = self._turns + 1, time.monotonic() - self._began
        has_updated = rounds > self._rounds
        if taken_s < LIMIT_S and not (
            has_updated and (self._turns >= self.most_turns or taken_s >= ENOUGH_S)
        ):
            return False
        run.trail.mark(run.step)
        return True
