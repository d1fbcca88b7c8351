"""Starts trainers for one run until it is done, stopped or hopeless. The caller holds the owner's lock."""

import shlex
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from harness.config import scripts
from harness.config.schema import Config
from harness.errors import HarnessError
from harness.host.claims.claims import Claim
from harness.host.runtimes.base import Runtime
from harness.host.supervise import data_watch, policy
from harness.host.supervise.deadline import Deadline
from harness.host.supervise.failure import Failure
from harness.host.supervise.policy import Caps, EvalRetries
from harness.host.supervise.progress import Gauge, Progress, Watcher
from harness.host.supervise.record_updater import RecordUpdater
from harness.host.supervise.signals import Stops, on_stop_signals
from harness.host.supervise.standby import Standby
from harness.host.supervise.work_folder import WorkFolder
from harness.host.supervise.worker_group import WorkerGroup, Workload
from harness.storage.folder import RunFolder
from harness.storage.journal import Journal
from harness.storage.memory_log import MemoryLog
from harness.storage.record import Record, RunState
from harness.util.units import MIB, show_bytes
from harness.worker.protocol import messages
from harness.worker.protocol.messages import Report, Task

RECORD_EVERY_S, DISK_EVERY_S = 1.0, 2.0
MOST_LINES_A_TICK = 500  # of a script's output, for the terminal. The log has them all.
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
    stop_at: int = 0  # a step


@dataclass(frozen=True)
class Ending:
    state: RunState
    message: str | None = None
    interrupted: bool = False
    may_go_on: bool = False  # by itself, since it was stopped and no person asked for that
    has_progressed: bool = False

    @property
    def exit_code(self) -> int:
        return 0 if self.state == "done" else 130 if self.interrupted else 1


class Supervisor:
    def __init__(
        self, run: Assignment, watcher: Watcher, stop_if: Callable[[], bool], deadline: Deadline | None = None
    ) -> None:
        """`stop_if` is asked several times a second."""
        self._run, self._record, self._watcher, self._stop_if = run, run.record, watcher, stop_if
        self._journal = Journal(run.folder, run.record)
        self._updater = RecordUpdater(self._journal, watcher, run.runtime.image_id)
        self._decision = policy.Decision(policy.History(), run.caps)
        self._ending: Ending | None = None  # set as soon as it is known that no further trainer starts
        self._eval_retries, self._memory = EvalRetries(), MemoryLog(run.folder)
        self._stops, self._deadline, self._first_step = Stops(), deadline, run.record.checkpoint_step
        self._suspects_replay = self._has_saved_for_stop = False
        self._record_due = self._disk_due = 0.0
        self._is_script = bool(scripts.command(run.config))
        self._printed: deque[str] = deque(maxlen=MOST_LINES_A_TICK)
        self._work = None if run.record.counts_steps else WorkFolder(run.folder.work)
        if self._work:
            self._work.has_changed()
        self._resume = f"python -m harness resume {shlex.quote(str(run.folder.path))}"

    def run(self) -> Ending:
        self._record.state, self._record.message = "running", None
        with on_stop_signals(self._stops.numbers.append):
            try:
                with Standby() as standby:
                    while not self._ending:
                        self._attempt(standby)
            except BaseException as error:
                failed = Ending("failed", f"The supervisor failed: {error!r}. Go on with: {self._resume}")
                self._close(failed if isinstance(error, Exception) else self._stopped())
                raise
            self._close(self._ending)
        has_worked = bool(self._ending.may_go_on and self._work and self._work.has_changed())
        return replace(
            self._ending, has_progressed=has_worked or self._record.checkpoint_step > self._first_step
        )

    def _attempt(self, standby: Standby) -> None:
        run, decision = self._run, self._decision
        task = Task(
            spec=run.spec,
            expects_checkpoint=self._record.checkpoint_step > 0,
            checkpoints_at=list(decision.checkpoints_at),
            cut_episodes=decision.cut_episodes,
            check_replay=self._suspects_replay,
            is_mended=self._record.is_newly_mended,
            stop_at=run.stop_at,
            evaluated=self._eval_retries.notes,
        )
        if decision.history.tries_without_progress >= max(1, run.config.train.retries - 1):
            standby.end()  # The last try owes nothing to those before it.
        self._check_data()
        self._updater.trainer_started()
        load = Workload(run.config.agent.trainer_module, run.config, run.folder, task)
        with WorkerGroup(run.runtime, load, decision.caps, run.claim, self._log, standby) as group:
            for event in group.events():
                if isinstance(event, Failure):
                    self._sim_failed(group, event)
                elif event:
                    self._reported(event)
                else:
                    self._tick(group)
                if self._ending:
                    group.stop()
                if self._stops.is_urgent:
                    group.trainer.end()
        self._tick(group)
        self._trainer_ended(group)

    def _trainer_ended(self, group: WorkerGroup) -> None:
        word, failure = group.trainer.last_word, group.trainer_failure()
        if isinstance(word, messages.Finished):
            self._updater.report(word)
            self._check_data()
            self._ending = Ending("done")
        elif isinstance(word, messages.Failed) and failure.cause == "crash" and not self._has_saved_for_stop:
            self._ending = self._explain(word.error, failure.detail, failure)
        elif group.trainer.was_stopped:
            self._ending = self._ending or self._stopped()
            saved, reached = self._record.checkpoint_step, failure.step
            if reached > saved and self._record.counts_steps and not self._has_saved_for_stop:
                self._journal.event("unsaved", reached)
                unsaved = (
                    f"The trainer ended before it could save, so steps {saved:,} to {reached:,} "
                    "will run again."
                )
                self._ending = replace(self._ending, message=f"{unsaved} {self._ending.message}")
        elif not self._ending:
            self._decide(group, replace(failure, step=max(failure.step, self._record.checkpoint_step)))

    def _sim_failed(self, group: WorkerGroup, failure: Failure) -> None:
        if self._ending:
            return
        decision = self._decide(group, failure)
        if decision.give_up:
            return
        self._record.sim_restarts += 1
        if decision.cut_episodes:
            group.trainer.tell(messages.CutEpisodes())
        if decision.caps != group.caps:
            try:
                group.set_caps(decision.caps)
            except HarnessError as error:
                self._watcher.say(str(error))
            else:
                caps = {"trainer_bytes": group.caps.trainer_bytes, "sim_bytes": group.caps.sim_bytes}
                self._journal.event("adapt", failure.step, **caps)
                self._watcher.say(
                    f"The sidecar's share of the budget grows to {show_bytes(group.caps.sim_bytes)}."
                )
        self._decision = replace(decision, caps=group.caps, cut_episodes=False)

    def _decide(self, group: WorkerGroup, failure: Failure) -> policy.Decision:
        self._updater.failure(failure)
        self._suspects_replay = failure.cause == "corrupt" or "SIGBUS" in failure.detail  # as from a bad map
        checkpoint_step, start_step = self._record.checkpoint_step, self._updater.start_step
        floor = max(self._run.trainer_floor_bytes, group.trainer.vitals.peak_bytes + TRAINER_HEADROOM_BYTES)
        situation = policy.Situation(
            caps=group.caps,
            trainer_floor_bytes=floor,
            checkpoint_step=checkpoint_step,
            start_step=checkpoint_step if start_step is None else start_step,
            retries=self._run.config.train.retries,
            work_changed=self._work.has_changed() if self._work else None,
            may_skip=self._run.config.env.skip_failing_episodes,
            lived_s=time.time() - group.trainer.started,
        )
        if self._eval_retries.excuse(failure):
            self._decision = policy.retry(self._decision.history, failure, situation)
        else:
            self._decision = policy.decide(self._decision.history, failure, situation)
        if self._decision.give_up:
            text = failure.with_evidence(self._decision.give_up, self._run.folder.log)
            ways = self._ways_past_a_bug(failure.in_env) if failure.cause == "crash" else ""
            self._ending = Ending("failed", text + (ways or f"\nGo on with: {self._resume}"))
        return self._decision

    def _ways_past_a_bug(self, is_in_env: bool) -> str:
        env, ways = self._run.config.env, ""
        if env.code:
            ways += (
                f"\nOnce you have mended your code, go on with: {self._resume} "
                f"{shlex.quote(f'env.code={env.code}')}"
            )
        if is_in_env and not env.skip_failing_episodes:
            ways += (
                f"\nTo cut short each episode that fails, go on with: {self._resume} "
                "env.skip_failing_episodes=true"
            )
        return ways

    def _reported(self, message: Report) -> None:
        self._updater.report(message)
        self._eval_retries.report(message)
        if isinstance(message, messages.Corrupted):
            # The run steps back, and going over old ground is progress again.
            self._decision = replace(self._decision, history=policy.History())
        elif isinstance(message, messages.Checkpointed):
            self._has_saved_for_stop |= message.reason == "stop"
            self._check_disk()

    def _check_data(self) -> None:
        data_watch.check(self._run.folder, self._record, self._updater.report, self._watcher.say)

    def _check_disk(self) -> None:
        limit, self._disk_due = self._run.config.budget.disk, time.monotonic() + DISK_EVERY_S
        if limit and not self._ending and (used := self._run.folder.disk_bytes()) > limit:
            sizes = f"The run holds {show_bytes(used)}, more than budget.disk, {show_bytes(limit)}."
            self._ending = Ending("stopped", f"{sizes} Go on with: {self._resume} budget.disk=SIZE")

    def _log(self, role: str, text: str) -> None:
        self._journal.log(f"[{role}] {text}")
        if self._is_script and role == "trainer":
            self._printed.append(text)

    def _tick(self, group: WorkerGroup) -> None:
        record = self._record
        if printed := [self._printed.popleft().rpartition("\r")[2] for _ in range(len(self._printed))]:
            self._watcher.say("\n".join(printed))
        if self._is_script and time.monotonic() >= self._disk_due:  # It writes whenever it likes.
            self._check_disk()
        if self._updater.start_step is not None:
            record.steps = max(group.trainer.vitals.step, record.checkpoint_step)
        for name, peak in group.peaks().items():
            record.peaks[name] = max(peak, record.peaks.get(name, 0))
        if not self._ending and (self._stops.numbers or self._run.folder.stop_request.exists()):
            doing = "Stopping at a checkpoint" if record.counts_steps else "Asking the script to end"
            self._watcher.say(f"{doing}.{self._stops.hint}")
            self._ending = self._stopped()
        if not self._ending and (self._stop_if() or (self._deadline and self._deadline.has_passed())):
            self._ending = self._stopped()
        if not self._ending and self._journal.failure:
            self._ending = self._explain("WriteFailed", str(self._journal.failure))
        if (now := time.monotonic()) >= self._record_due:
            self._journal.save(with_spare=False)
            self._record_due = now + RECORD_EVERY_S
        workers = group.workers().items()
        for name, worker in workers:
            self._memory.offer(name, worker.started, record.steps, worker.vitals.used_bytes, worker.cap_bytes)
        self._watcher.show(
            Progress(
                step=record.steps,
                total_steps=self._run.config.train.steps if record.counts_steps else 0,
                recent_return=record.recent_return,
                memory=[Gauge(name, worker.vitals.used_bytes, worker.cap_bytes) for name, worker in workers],
                restarts=record.restarts,
                sim_restarts=record.sim_restarts,
                training=self._updater.start_step is not None,
            )
        )

    def _explain(self, error: str, message: str, failure: Failure | None = None) -> Ending:
        if error == "WriteFailed":
            return Ending("stopped", f"{message} Make room on that disk, then go on with: {self._resume}")
        if error == "NoGoodCheckpoint":
            ways = (
                f"Nothing is deleted, and `resume` looks at them again. To train anew: {self._resume} "
                "--from-start"
            )
            return Ending("failed", f"{message} {ways}")
        if error == "ReplayOutOfReach":
            repair = f"python -m harness verify --repair {shlex.quote(str(self._run.folder.path))}"
            ways = f"Bring it back, or give it up with `{repair}`, which costs the run its exactness."
            return Ending("failed", f"The run's {message} {ways} Then go on with: {self._resume}")
        text = f"The run failed at step {self._record.steps:,}. {message}"
        text = failure.with_evidence(text, self._run.folder.log) if failure else text
        return Ending("failed", text + (self._ways_past_a_bug(True) if error == "EnvFault" else ""))

    def _stopped(self) -> Ending:
        why = f"{self._deadline.reason} " if self._deadline and self._deadline.reason else ""
        is_asked = self._stops.is_from_a_terminal or self._run.folder.stop_request.exists()
        return Ending("stopped", f"{why}Go on with: {self._resume}", interrupted=True, may_go_on=not is_asked)

    def _close(self, ending: Ending) -> None:
        self._updater.close(ending.state, ending.message)
        self._run.folder.stop_request.unlink(missing_ok=True)
