"""Writes a job's checkpoints and snapshots: when they are due, before a long update, and at a stop."""

import time
from collections.abc import Callable
from dataclasses import replace

from harness.config.schema import Config
from harness.config.values import due
from harness.job.metrics import Metrics
from harness.job.parts import Parts
from harness.job.status import Status
from harness.job.timing import CheckpointTiming, LongTurns
from harness.job.tracking import Weights
from harness.job.trail import Trail
from harness.storage import policies
from harness.storage.checkpoints import ARCHIVE, Checkpoints, summarize
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy
from harness.util.trees import State
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link, Stopped

STOP_PATIENCE_S = 1.5  # for a turn to end by itself
# Code that is not ours *scouts* after a stop's checkpoint: it goes on, to leave a trail for its resume.
SCOUTING_S = 0.5
SCOUTING_STEPS = 512


class Snapshots:
    """Keeps policies for good. `complete` adds what a policy needs beside its weights."""

    def __init__(
        self,
        link: Link,
        folder: RunFolder,
        weights: Callable[[], Weights],
        complete: Callable[[Policy], Policy],
    ) -> None:
        self._link = link
        self._folder = folder
        self._weights = weights
        self._complete = complete

    def keep(self, step: int) -> None:
        self._link.heartbeat.beat(Phase.SAVING)
        policies.keep_snapshot(self._folder, self._complete(Policy(self._weights(), step)))


class Saver:
    def __init__(
        self,
        config: Config,
        link: Link,
        status: Status,
        parts: Parts,
        checkpoints: Checkpoints,
        snapshots: Snapshots,
        metrics: Metrics,
        trail: Trail,
    ) -> None:
        self.archive: Callable[[], bytes] | None = None  # gives another tool's own checkpoint
        self.is_sealed = False  # by a stop, after which nothing more is saved
        self._config = config
        self._link = link
        self._status = status
        self._parts = parts
        self._checkpoints = checkpoints
        self._snapshots = snapshots
        self._metrics = metrics
        self._trail = trail
        self._timing = CheckpointTiming(config, link, status.step)
        self._long_turns = LongTurns(status.step)
        self._saved_step = status.step  # of the newest checkpoint
        self._has_saved_end = bool(status.end_reason)
        self._snapshot_step = status.step  # up to which no snapshot is due any more
        self._held: messages.Checkpointed | None = None  # from just before this turn
        self._stop_seen_at: float | None = None
        self._scouting_until = 0.0

    @property
    def watched_from(self) -> float:
        """The step from which a checkpoint may be due before any turn, and not only by its schedule."""
        status = self._status
        if status.reason_to_save or self._held or self._timing.awaits_failure:
            return status.step
        return self._long_turns.watched_from(status.step, self._config.train.total_envs)

    def save(self, reason: str, *, draft: bool = False) -> int:
        """Writes a checkpoint, and returns its size. Returns 0 if there is nothing new to save.

        A `draft` is left for the script's worker to publish.
        """
        status = self._status
        # 1. A snapshot comes before any checkpoint of its step, so that no restart passes one over.
        self.keep_snapshot()
        has_new_end = status.end_reason and not self._has_saved_end
        has_news = status.step != self._saved_step or has_new_end
        if self.is_sealed or not status.step or not has_news:
            return 0

        # 2. Each part gives its keys, and all is written to a side folder and synced.
        written = self._draft(reason)
        # 3. A rename makes it count.
        if not draft:
            self._checkpoints.publish(status.step)
        self._saved_step = status.step
        self._has_saved_end = bool(status.end_reason)
        # 4. The supervisor is told.
        self._link.send(replace(written, draft=draft))
        # 5. Older checkpoints go, and then what only they needed.
        if not draft:
            self._drop_old()
            self._timing.saved()
        status.quiet_until_step = 0  # The trail needs a mark after the next turn.
        status.beat()
        return written.bytes

    def read_newest(self) -> State:
        return self._checkpoints.read(self._saved_step)

    def keep_snapshot(self) -> None:
        """Keeps a snapshot, if one has come due since the last call."""
        every_steps = self._config.checkpoint.snapshot_every_steps
        if not every_steps:
            return
        step = self._status.step
        steps = range(self._snapshot_step + 1, step + 1)
        self._snapshot_step = step
        if due(steps, every_steps) and not (self._link.task.probe or self.is_sealed):
            self._snapshots.keep(step)

    def expect_updates(self, every_steps: int, late_steps: int) -> None:
        """Announces updates that may be long. A stop in one then falls back on the state just before it."""
        self._long_turns.expect(self._status.step, every_steps, late_steps)

    def after_turn(self, steps: range, taken_s: float) -> None:
        self._long_turns.note(steps, taken_s)
        if self._held:
            self._held = None
            self._checkpoints.drop_held()

    def before_turn(self, last_steps: range, now: float) -> None:
        """Writes a checkpoint if one is due, or else holds one ready if the next turn will be long."""
        status = self._status
        reason = None
        if last_steps:
            reason = self._timing.reason(last_steps, now) or status.reason_to_save
        if reason:
            status.reason_to_save = None
            self.save(reason)
        elif self._is_long_turn_next(len(last_steps)) and status.step != self._saved_step:
            self._held = self._draft("stop")
            self._checkpoints.hold(status.step)

    def stop_between_turns(self, is_over: bool) -> None:
        """Saves, and raises Stopped. It returns only for another turn of scouting."""
        if not self.is_sealed:
            self.save("stop")
            self.is_sealed = True
            self._metrics.is_muted = True
            self._trail.is_dense = True
            self._scouting_until = time.monotonic()
            if self._should_scout():
                self._scouting_until += SCOUTING_S
        has_gone_far = self._status.step >= self._saved_step + SCOUTING_STEPS
        if is_over or has_gone_far or time.monotonic() >= self._scouting_until:
            self._link.stop_asked = True
            raise Stopped

    def stop_in_turn(self) -> None:
        """Gives up a turn that goes on for long, if the state before it is saved."""
        turn_step = self._status.turn_step
        self._stop_seen_at = self._stop_seen_at or time.monotonic()
        if time.monotonic() - self._stop_seen_at < STOP_PATIENCE_S:
            return
        if self._held:
            self._checkpoints.publish_held(turn_step)
            self._link.send(self._held)
            self._held = None
            self._saved_step = turn_step
        if self.is_sealed or self._saved_step == turn_step:
            self.is_sealed = True
            raise Stopped

    def _is_long_turn_next(self, turn_steps: int) -> bool:
        step = self._status.step
        is_near = step >= self._long_turns.watched_from(step, self._config.train.total_envs)
        return is_near and self._long_turns.is_next(step, turn_steps)

    def _should_scout(self) -> bool:
        if not self._config.has_foreign_code or not self._saved_step or self._status.inexact_reasons:
            return False
        return self._link.is_supervised and self._link.stop_asked and not self._long_turns.has_seen_one

    def _draft(self, reason: str) -> messages.Checkpointed:
        self._link.heartbeat.beat(Phase.SAVING)
        state = self._parts.save()
        files = {ARCHIVE: self.archive()} if self.archive else None
        size = self._checkpoints.draft(state, files)
        self._stop_seen_at = None
        return messages.Checkpointed(**summarize(state), reason=reason, bytes=size)

    def _drop_old(self) -> None:
        self._checkpoints.keep_only(1 if self._link.task.probe else self._config.checkpoint.keep)
        self._trail.saved(self._checkpoints.steps()[0])
        self._parts.release(self._checkpoints)
