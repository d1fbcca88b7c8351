"""Starts trainers for one run until it is done, stopped or hopeless. The caller holds the owner's lock."""

import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from harness.config.schema import Config
from harness.errors import HarnessError
from harness.runs.folder import RunFolder
from harness.runs.journal import Journal
from harness.runs.memory_log import MemoryLog
from harness.runs.record import Record, RunState
from harness.supervise import policy
from harness.supervise.bookkeeping import Books
from harness.supervise.caps import Caps
from harness.supervise.claims import Claim
from harness.supervise.crew import Crew, Task
from harness.supervise.evaluations import Evaluations
from harness.supervise.failure import Failure
from harness.supervise.progress import Gauge, Progress, Watcher
from harness.supervise.runtimes.base import Runtime
from harness.supervise.signals import on_stop_signals
from harness.units import MIB, show_bytes

RECORD_EVERY_S = 1.0
TRAINER_HEADROOM_BYTES = 128 * MIB


@dataclass(frozen=True)
class Assignment:
    """A run that is planned and ready to train."""

    folder: RunFolder
    config: Config
    record: Record
    runtime: Runtime
    caps: Caps
    claim: Claim
    trainer_floor_bytes: int
    spec: dict[str, Any] | None


@dataclass(frozen=True)
class Ending:
    state: RunState
    message: str | None = None
    interrupted: bool = False

    @property
    def exit_code(self) -> int:
        return 0 if self.state == "done" else 130 if self.interrupted else 1


class Supervisor:
    def __init__(self, run: Assignment, watcher: Watcher, stop_if: Callable[[], bool]) -> None:
        """`stop_if` is asked several times a second."""
        self._run, self._record, self._watcher, self._stop_if = run, run.record, watcher, stop_if
        self._journal = Journal(run.folder, run.record)
        self._books = Books(self._journal, watcher, run.runtime.image_id)
        self._decision = policy.Decision(policy.History(), run.caps)
        self._ending: Ending | None = None  # set as soon as it is known that no further trainer starts
        self._evaluations, self._memory = Evaluations(), MemoryLog(run.folder)
        self._signals = 0
        self._record_due = 0.0
        self._resume = f"python -m harness resume {shlex.quote(str(run.folder.path))}"

    def run(self) -> Ending:
        self._record.state, self._record.message = "running", None
        with on_stop_signals(self._on_signal):
            try:
                while not self._ending:
                    self._attempt()
            except BaseException as error:
                self._close(Ending("failed", f"The supervisor failed: {error}"))
                raise
            self._close(self._ending)
        return self._ending

    def _attempt(self) -> None:
        run, decision = self._run, self._decision
        arguments = {
            "spec": run.spec,
            "expects_checkpoint": self._record.checkpoint_step > 0,
            "checkpoints_at": decision.checkpoints_at,
            "cut_episodes": decision.cut_episodes,
            "evaluated": self._evaluations.notes,
        }
        self._books.trainer_started()
        module = "stock" if run.config.agent.name == "rllib" else "training"
        task = Task(f"harness.train.{module}", run.config, run.folder, arguments)
        with Crew(run.runtime, task, decision.caps, run.claim, self._journal.log) as crew:
            for event in crew.events():
                if isinstance(event, Failure):
                    self._sim_failed(crew, event)
                elif event:
                    self._reported(event)
                else:
                    self._tick(crew)
                if self._ending:
                    crew.stop()
                if self._signals > 1:
                    crew.trainer.end()
        self._tick(crew)
        self._trainer_ended(crew)

    def _trainer_ended(self, crew: Crew) -> None:
        word, failure = crew.trainer.last_word, crew.trainer_failure()
        if word["kind"] == "finished":
            self._ending = Ending("done")
        elif word["kind"] == "failed" and failure.cause == "crash":
            self._ending = self._explain(word["error"], failure.detail)
        elif crew.trainer.was_stopped:
            self._ending = self._ending or self._stopped()
        elif not self._ending:
            self._decide(crew, replace(failure, step=max(failure.step, self._record.checkpoint_step)))

    def _sim_failed(self, crew: Crew, failure: Failure) -> None:
        if self._ending:
            return
        decision = self._decide(crew, failure)
        if decision.give_up:
            return
        self._record.sim_restarts += 1
        if decision.cut_episodes:
            crew.trainer.tell(kind="cut_episodes")
        if decision.caps != crew.caps:
            try:
                crew.set_caps(decision.caps)
            except HarnessError as error:
                self._watcher.say(str(error))
            else:
                caps = {"trainer_bytes": crew.caps.trainer_bytes, "sim_bytes": crew.caps.sim_bytes}
                self._journal.event("adapt", failure.step, **caps)
                self._watcher.say(
                    f"The sidecar's share of the budget grows to {show_bytes(crew.caps.sim_bytes)}."
                )
        self._decision = replace(decision, caps=crew.caps, cut_episodes=False)

    def _decide(self, crew: Crew, failure: Failure) -> policy.Decision:
        self._books.failure(failure)
        checkpoint_step, start_step = self._record.checkpoint_step, self._books.start_step
        floor = max(self._run.trainer_floor_bytes, crew.trainer.pulse["peak_bytes"] + TRAINER_HEADROOM_BYTES)
        situation = policy.Situation(
            caps=crew.caps,
            trainer_floor_bytes=floor,
            checkpoint_step=checkpoint_step,
            start_step=checkpoint_step if start_step is None else start_step,
            retries=self._run.config.train.retries,
        )
        if self._evaluations.excuse(failure):
            self._decision = policy.retry(self._decision.history, failure, situation)
        else:
            self._decision = policy.decide(self._decision.history, failure, situation)
        if self._decision.give_up:
            self._ending = Ending("failed", f"{self._decision.give_up} Then go on with: {self._resume}")
        return self._decision

    def _reported(self, message: dict[str, Any]) -> None:
        self._books.report(message)
        self._evaluations.report(message)
        if message["kind"] == "corrupt":  # The run steps back, and going over old ground is progress again.
            self._decision = replace(self._decision, history=policy.History())
        elif message["kind"] == "checkpoint" and not self._ending:
            limit = self._run.config.budget.disk
            if limit and (used := self._run.folder.disk_bytes()) > limit:
                sizes = f"The run holds {show_bytes(used)}, more than budget.disk, {show_bytes(limit)}."
                self._ending = Ending("stopped", f"{sizes} Go on with: {self._resume} budget.disk=SIZE")

    def _tick(self, crew: Crew) -> None:
        record = self._record
        if self._books.start_step is not None:
            record.steps = max(crew.trainer.pulse["step"], record.checkpoint_step)
        for name, peak in crew.peaks().items():
            record.peaks[name] = max(peak, record.peaks.get(name, 0))
        if not self._ending and (self._signals or self._run.folder.stop_request.exists()):
            self._watcher.say("Stopping at a checkpoint. A second Ctrl-C stops at once.")
            self._ending = self._stopped()
        if not self._ending and self._stop_if():
            self._ending = self._stopped()
        if not self._ending and self._journal.failure:
            self._ending = self._explain("WriteFailed", str(self._journal.failure))
        if (now := time.monotonic()) >= self._record_due:
            self._journal.save(with_spare=False)
            self._record_due = now + RECORD_EVERY_S
        members = crew.members().items()
        for name, member in members:
            self._memory.offer(
                name, member.started, record.steps, member.pulse["used_bytes"], member.cap_bytes
            )
        self._watcher.show(
            Progress(
                step=record.steps,
                total_steps=self._run.config.train.steps,
                recent_return=record.recent_return,
                memory=[
                    Gauge(name, member.pulse["used_bytes"], member.cap_bytes) for name, member in members
                ],
                restarts=record.restarts,
                sim_restarts=record.sim_restarts,
                training=self._books.start_step is not None,
            )
        )

    def _explain(self, error: str, message: str) -> Ending:
        if error == "WriteFailed":
            return Ending("stopped", f"{message} Make room on that disk, then go on with: {self._resume}")
        if error == "NoGoodCheckpoint":
            self._record.weights_sha256 = None
            return Ending("failed", f"{message} To train the same run again: {self._resume} --from-start")
        return Ending("failed", f"The run failed at step {self._record.steps:,}. {message}")

    def _stopped(self) -> Ending:
        return Ending("stopped", f"Go on with: {self._resume}", interrupted=True)

    def _on_signal(self) -> None:
        self._signals += 1

    def _close(self, ending: Ending) -> None:
        record = self._record
        record.state, record.message = ending.state, ending.message
        if ending.state == "stopped":
            record.steps = record.checkpoint_step
        self._journal.event(ending.state, record.steps, message=ending.message)
        self._journal.close()
        self._run.folder.stop_request.unlink(missing_ok=True)
