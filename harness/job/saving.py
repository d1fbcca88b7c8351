"""Writes a job's checkpoints: when they are due, before a long update, and at a stop."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.job.timing import CheckpointTiming, LongTurns
from harness.storage.checkpoints import ARCHIVE, Checkpoints, summarize
from harness.util.trees import State
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Stopped

if TYPE_CHECKING:
    from harness.job.core import Job

STOP_PATIENCE_S = 1.5  # for a turn to end by itself
# How far code that is not ours goes on after a stop's checkpoint, to leave a trail for its resume.
SCOUTING_S, SCOUTING_STEPS = 0.5, 512


class Saver:
    def __init__(
        self, run: "Job", checkpoints: Checkpoints, state: Callable[[], State], drop_old: Callable[[], None]
    ) -> None:
        self.step = run.step  # of the newest checkpoint
        self.archive: Callable[[], bytes] | None = None
        self.wish: str | None = None  # a reason to save after this turn
        self.is_sealed = False  # by a stop, after which nothing more is saved
        self.long_turns = LongTurns(run.step)
        self._run, self._link, self._checkpoints = run, run.link, checkpoints
        self._state, self._drop_old = state, drop_old
        self._timing, self._has_saved_end = (
            CheckpointTiming(run.config, run.link, run.step),
            bool(run.end_reason),
        )
        self._held: messages.Checkpointed | None = None  # from just before this turn
        self._stop_seen_at: float | None = None
        self._scouting_until = 0.0

    def save(self, reason: str, *, draft: bool = False) -> int:
        run = self._run
        is_news = run.step != self.step or (run.end_reason and not self._has_saved_end)
        if self.is_sealed or not (is_news and run.step):
            return 0
        written = self._draft(reason)
        if not draft:
            self._checkpoints.publish(run.step)
        self.step, self._has_saved_end = run.step, bool(run.end_reason)
        self._link.send(replace(written, draft=draft))
        if not draft:
            self._drop_old()
            self._timing.saved()
        run.beat()
        return written.bytes

    def after_turn(self, steps: range, taken_s: float) -> None:
        self.long_turns.note(steps, taken_s)
        if self._held:
            self._held = None
            self._checkpoints.drop_held()

    def before_turn(self, last_steps: range, now: float) -> None:
        step = self._run.step
        if last_steps and (reason := self._timing.reason(last_steps, now) or self.wish):
            self.wish = None
            self.save(reason)
        elif self.long_turns.is_next(step, len(last_steps)) and step != self.step:
            self._held = self._draft("stop")
            self._checkpoints.hold(step)

    def stop_between_turns(self, is_over: bool) -> None:
        """Returns only for another turn of scouting."""
        run = self._run
        if not self.is_sealed:
            self.save("stop")
            self.is_sealed = run.metrics.is_muted = run.trail.is_dense = True
            has_doubt = run.config.has_foreign_code and self.step and not run.inexact_reasons
            can_scout = (
                self._link.is_supervised and self._link.stop_asked and not self.long_turns.has_seen_one
            )
            self._scouting_until = time.monotonic() + SCOUTING_S * bool(has_doubt and can_scout)
        if is_over or time.monotonic() >= self._scouting_until or run.step >= self.step + SCOUTING_STEPS:
            self._link.stop_asked = True
            raise Stopped

    def stop_in_turn(self, turn_step: int) -> None:
        """Gives up a turn that goes on for long, if the state before it is saved."""
        self._stop_seen_at = self._stop_seen_at or time.monotonic()
        if time.monotonic() - self._stop_seen_at < STOP_PATIENCE_S:
            return
        if self._held:
            self._checkpoints.publish_held(turn_step)
            self._link.send(self._held)
            self._held, self.step = None, turn_step
        if self.is_sealed or self.step == turn_step:
            self.is_sealed = True
            raise Stopped

    def _draft(self, reason: str) -> messages.Checkpointed:
        self._link.heartbeat.beat(Phase.SAVING)
        size = self._checkpoints.draft(
            state := self._state(), {ARCHIVE: self.archive()} if self.archive else None
        )
        self._stop_seen_at = None
        return messages.Checkpointed(**summarize(state), reason=reason, bytes=size)
