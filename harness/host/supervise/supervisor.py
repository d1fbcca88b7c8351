"""Starts trainers for one run until it is done, stopped or hopeless. The caller holds the owner's lock."""

import shlex
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.config import scripts
from harness.errors import HarnessError
from harness.host.claims.claims import Claim
from harness.host.plan.planner import Planned
from harness.host.supervise import data_watch, policy
from harness.host.supervise.deadline import Deadline
from harness.host.supervise.failure import Failure
from harness.host.supervise.policy import Caps, EvalRetries
from harness.host.supervise.progress import Gauge, Progress, Watcher
from harness.host.supervise.record_updater import RecordUpdater
from harness.host.supervise.signals import Stops, on_stop_signals
from harness.host.supervise.work_folder import WorkFolder
from harness.host.supervise.worker import Standby
from harness.host.supervise.worker_group import WorkerGroup
from harness.storage import programs
from harness.storage.folder import RunFolder
from harness.storage.journal import Journal
from harness.storage.memory_log import MemoryLog
from harness.storage.record import Record, RunState
from harness.util.units import MIB, show_bytes
from harness.worker.protocol import messages
from harness.worker.protocol.messages import Report
from harness.worker.protocol.tasks import TrainerTask

RECORD_EVERY_S = 1.0
DISK_EVERY_S = 2.0
MOST_LINES_A_TICK = 500  # of a script's output, for the terminal. The log has them all.
TRAINER_HEADROOM_BYTES = 128 * MIB


@dataclass(frozen=True)
class Ending:
    state: RunState
    message: str | None = None
    interrupted: bool = False
    may_go_on: bool = False  # by itself, since it was stopped and no person asked for that
    has_progressed: bool = False

    @property
    def exit_code(self) -> int:
        if self.state == "done":
            return 0
        return 130 if self.interrupted else 1


class Supervisor:
    def __init__(
        self,
        folder: RunFolder,
        record: Record,
        planned: Planned,
        claim: Claim,
        watcher: Watcher,
        *,
        stop_if: Callable[[], bool],
        stop_at: int = 0,
        deadline: Deadline | None = None,
    ) -> None:
        """Prepares to train a planned run.

        The run stops when `stop_if` says so, which is asked several times a second, at step `stop_at` if that
        is not 0, and when the deadline has passed.
        """
        self._folder = folder
        self._record = record
        self._config = planned.config
        self._plan = planned.plan
        self._runtime = planned.runtime
        self._claim = claim
        self._watcher = watcher
        self._stop_if = stop_if
        self._stop_at = stop_at
        self._deadline = deadline

        self._journal = Journal(folder, record)
        self._updater = RecordUpdater(self._journal, watcher, planned.runtime.image_id)
        self._memory_log = MemoryLog(folder)
        self._stops = Stops()
        self._eval_retries = EvalRetries()
        self._decision = policy.Decision(policy.History(), planned.plan.caps)
        self._ending: Ending | None = None  # set as soon as it is known that no further trainer starts
        self._first_step = record.checkpoint_step
        self._suspects_replay = False
        self._has_saved_for_stop = False
        self._record_due = 0.0
        self._disk_due = 0.0
        self._resume = f"python -m harness resume {shlex.quote(str(folder.path))}"

        self._is_script = bool(scripts.command(planned.config))
        self._printed: deque[str] = deque(maxlen=MOST_LINES_A_TICK)
        self._work = None if record.counts_steps else WorkFolder(folder.work)

    def run(self) -> Ending:
        self._record.state = "running"
        self._record.message = None
        with on_stop_signals(self._stops.numbers.append):
            try:
                with Standby() as standby:
                    while not self._ending:
                        self._attempt(standby)
            except Exception as error:
                self._close(Ending("failed", f"The supervisor failed: {error!r}. Go on with: {self._resume}"))
                raise
            except BaseException:
                self._close(self._stopped())
                raise
            self._close(self._ending)
        has_worked = bool(self._ending.may_go_on and self._work and self._work.has_changed())
        has_saved = self._record.checkpoint_step > self._first_step
        return replace(self._ending, has_progressed=has_worked or has_saved)

    def _attempt(self, standby: Standby) -> None:
        """Starts one trainer, and follows it to its end."""
        decision = self._decision
        task = TrainerTask(
            spec=self._plan.footprint.model_dump()["spec"],
            expects_checkpoint=self._record.checkpoint_step > 0,
            checkpoints_at=list(decision.checkpoints_at),
            cut_episodes=decision.cut_episodes,
            check_replay=self._suspects_replay,
            is_mended=self._record.has_new_code,
            programs_key=programs.key_for(self._folder),
            stop_at=self._stop_at,
            evaluated=self._eval_retries.notes,
        )
        if decision.history.tries_without_progress >= max(1, self._config.train.retries - 1):
            standby.end()  # The last try owes nothing to those before it.
        self._check_data()
        self._updater.trainer_started()
        group = WorkerGroup(
            self._runtime,
            self._config,
            self._folder,
            task,
            caps=decision.caps,
            claim=self._claim,
            log=self._log,
            standby=standby,
        )
        with group:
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
        last_word = group.trainer.last_word
        failure = group.trainer_failure()
        is_final = failure.cause == "crash" and not self._has_saved_for_stop
        if isinstance(last_word, messages.Finished):
            self._updater.report(last_word)
            self._check_data()
            self._ending = Ending("done")
        elif isinstance(last_word, messages.Failed) and is_final:
            self._ending = self._explain(last_word.error, failure.detail, failure)
        elif group.trainer.was_stopped:
            self._ending = self._with_unsaved_steps(self._ending or self._stopped(), failure.step)
        elif not self._ending:
            step = max(failure.step, self._record.checkpoint_step)
            self._decide(group, replace(failure, step=step))

    def _with_unsaved_steps(self, ending: Ending, reached: int) -> Ending:
        """Adds to the ending of a stop which steps were lost, if the trainer did not save them."""
        saved = self._record.checkpoint_step
        if reached <= saved or not self._record.counts_steps or self._has_saved_for_stop:
            return ending
        self._journal.event("unsaved", reached)
        unsaved = f"The trainer ended before it could save, so steps {saved:,} to {reached:,} will run again."
        return replace(ending, message=f"{unsaved} {ending.message}")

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
            self._grow_sims(group, decision.caps, failure.step)
        self._decision = replace(decision, caps=group.caps, cut_episodes=False)

    def _grow_sims(self, group: WorkerGroup, caps: Caps, step: int) -> None:
        try:
            group.set_caps(caps)
        except HarnessError as error:
            self._watcher.say(str(error))
            return
        self._journal.event("adapt", step, trainer_bytes=caps.trainer_bytes, sim_bytes=caps.sim_bytes)
        self._watcher.say(f"The sidecar's share of the budget grows to {show_bytes(caps.sim_bytes)}.")

    def _decide(self, group: WorkerGroup, failure: Failure) -> policy.Decision:
        """Notes a failure, and asks the restart policy what to do about it."""
        self._updater.failure(failure)
        self._suspects_replay = failure.cause == "corrupt" or "SIGBUS" in failure.detail  # as from a bad map
        situation = self._situation(group)
        if self._eval_retries.excuse(failure):
            self._decision = policy.retry(self._decision.history, failure, situation)
        else:
            self._decision = policy.decide(self._decision.history, failure, situation)
        if self._decision.give_up:
            text = failure.with_evidence(self._decision.give_up, self._folder.log)
            ways = self._ways_past_a_bug(failure.in_env) if failure.cause == "crash" else ""
            self._ending = Ending("failed", text + (ways or f"\nGo on with: {self._resume}"))
        return self._decision

    def _situation(self, group: WorkerGroup) -> policy.Situation:
        start_step = self._updater.start_step
        if start_step is None:
            start_step = self._record.checkpoint_step
        needed_bytes = group.trainer.vitals.peak_bytes + TRAINER_HEADROOM_BYTES
        return policy.Situation(
            caps=group.caps,
            trainer_floor_bytes=max(self._plan.trainer_floor_bytes, needed_bytes),
            checkpoint_step=self._record.checkpoint_step,
            start_step=start_step,
            retries=self._config.train.retries,
            work_changed=self._work.has_changed() if self._work else None,
            may_skip=self._config.env.skip_failing_episodes,
            lived_s=time.time() - group.trainer.started,
        )

    def _ways_past_a_bug(self, is_in_env: bool) -> str:
        env = self._config.env
        ways = ""
        if env.code:
            code_update = shlex.quote(f"env.code={env.code}")
            ways += f"\nOnce you have fixed your code, go on with: {self._resume} {code_update}"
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
            if message.reason == "stop":
                self._has_saved_for_stop = True
            self._check_disk()

    def _check_data(self) -> None:
        data_watch.check(self._folder, self._record, self._updater.report, self._watcher.say)

    def _check_disk(self) -> None:
        self._disk_due = time.monotonic() + DISK_EVERY_S
        limit = self._config.budget.disk
        if not limit or self._ending:
            return
        used = self._folder.disk_bytes()
        if used > limit:
            sizes = f"The run holds {show_bytes(used)}, more than budget.disk, {show_bytes(limit)}."
            self._ending = Ending("stopped", f"{sizes} Go on with: {self._resume} budget.disk=SIZE")

    def _log(self, role: str, text: str) -> None:
        self._journal.log(f"[{role}] {text}")
        if self._is_script and role == "trainer":
            self._printed.append(text)

    def _tick(self, group: WorkerGroup) -> None:
        """Does what is due several times a second."""
        record = self._record
        self._show_scripts_output()
        if self._is_script and time.monotonic() >= self._disk_due:  # It writes whenever it likes.
            self._check_disk()
        if self._updater.start_step is not None:
            record.steps = max(group.trainer.vitals.step, record.checkpoint_step)
        for name, peak in group.peaks().items():
            record.peaks[name] = max(peak, record.peaks.get(name, 0))
        if not self._ending:
            self._ending = self._reason_to_stop()
        now = time.monotonic()
        if now >= self._record_due:
            self._journal.save(with_spare=False)
            self._record_due = now + RECORD_EVERY_S
        self._show_progress(group)

    def _show_scripts_output(self) -> None:
        lines = []
        for _ in range(len(self._printed)):  # Another thread may add more meanwhile.
            line = self._printed.popleft()
            lines.append(line.rpartition("\r")[2])
        if lines:
            self._watcher.say("\n".join(lines))

    def _reason_to_stop(self) -> Ending | None:
        if self._stops.numbers or self._folder.stop_request.exists():
            doing = "Stopping at a checkpoint" if self._record.counts_steps else "Asking the script to end"
            self._watcher.say(f"{doing}.{self._stops.hint}")
            return self._stopped()
        if self._stop_if() or (self._deadline and self._deadline.has_passed()):
            return self._stopped()
        if self._journal.failure:
            return self._explain("WriteFailed", str(self._journal.failure))
        return None

    def _show_progress(self, group: WorkerGroup) -> None:
        record = self._record
        gauges = []
        for name, worker in group.workers().items():
            used_bytes = worker.vitals.used_bytes
            self._memory_log.offer(name, worker.started, record.steps, used_bytes, worker.cap_bytes)
            gauges.append(Gauge(name, used_bytes, worker.cap_bytes))
        progress = Progress(
            step=record.steps,
            total_steps=self._config.train.steps if record.counts_steps else 0,
            recent_return=record.recent_return,
            memory=gauges,
            restarts=record.restarts,
            sim_restarts=record.sim_restarts,
            training=self._updater.start_step is not None,
        )
        self._watcher.show(progress)

    def _explain(self, error: str, message: str, failure: Failure | None = None) -> Ending:
        """Returns the ending for an error of this class, which a restart would not get past."""
        if error == "WriteFailed":
            return Ending("stopped", f"{message} Make room on that disk, then go on with: {self._resume}")
        if error == "NoGoodCheckpoint":
            anew = f"{self._resume} --from-start"
            ways = f"Nothing is deleted, and `resume` looks at them again. To train anew: {anew}"
            return Ending("failed", f"{message} {ways}")
        if error == "ReplayOutOfReach":
            repair = f"python -m harness verify --repair {shlex.quote(str(self._folder.path))}"
            ways = f"Bring it back, or give it up with `{repair}`, which costs the run its exactness."
            return Ending("failed", f"The run's {message} {ways} Then go on with: {self._resume}")
        text = f"The run failed at step {self._record.steps:,}. {message}"
        if failure:
            text = failure.with_evidence(text, self._folder.log)
        if error == "EnvFault":
            text += self._ways_past_a_bug(is_in_env=True)
        return Ending("failed", text)

    def _stopped(self) -> Ending:
        message = f"Go on with: {self._resume}"
        if self._deadline and self._deadline.reason:
            message = f"{self._deadline.reason} {message}"
        is_asked = self._stops.is_from_a_terminal or self._folder.stop_request.exists()
        return Ending("stopped", message, interrupted=True, may_go_on=not is_asked)

    def _close(self, ending: Ending) -> None:
        self._updater.close(ending.state, ending.message)
        self._folder.stop_request.unlink(missing_ok=True)
