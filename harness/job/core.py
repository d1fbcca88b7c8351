"""`Job`: one start of a run, as training code sees it. It is a face over a list of checkpoint parts.

A restore is `__init__`, then the caller's setup, and then `begin`. A save is `Saver.save`, between two turns.
Nothing here that affects learning reads a clock or depends on when a checkpoint falls.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import wrapt

from harness.compiler import store
from harness.config import schema
from harness.config.values import due, next_due
from harness.job import seeding
from harness.job.metrics import Metrics
from harness.job.parts import Parts
from harness.job.probe import Probe
from harness.job.rl_parts import EnvsPart, ReplayPart
from harness.job.saving import Saver, Snapshots
from harness.job.settings import Settings
from harness.job.status import Status
from harness.job.tracking import TrackedPart, Weights
from harness.job.trail import Trail
from harness.storage.checkpoints import ARCHIVE, Checkpoints, summarize
from harness.storage.folder import RunFolder
from harness.storage.programs import PROGRAMS_BYTES
from harness.worker import portable, provenance
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link, leave

if TYPE_CHECKING:
    from harness.job.collector import Collector
    from harness.job.replay import Column, Replay
    from harness.job.vector import Envs

PROGRESS_EVERY_S = 0.5
QUIET_S = 0.01  # at most, from one look at all that may be due to the next
LEFT_ITS_LOOP = "The script ended before train.steps."


class Job:
    """One start of a run. Get it from `harness.job.current()`.

    Whoever makes one must hold the run's writer's lock.
    """

    def __init__(self, link: Link) -> None:
        task = link.task
        config = schema.validate(task.config)
        if config.train.portable:
            _become_portable(config)
        self.link = link
        self.config = config
        self.folder = RunFolder(Path(task.folder))
        self.seed = config.seed
        self.settings = Settings(getattr(config.agent, "settings", {}))
        if task.programs_key:
            store.use(store.Store(self.folder.programs, task.programs_key.encode(), PROGRAMS_BYTES))

        # 1. Register the parts. The status follows what is tracked, whose saving may add an inexact reason.
        self.status = Status(link, config.train.steps)
        self.tracked = TrackedPart(config, self.status, has_new_code=task.is_mended)
        self.metrics = Metrics(self.folder, self.status.inexact)
        streams = seeding.StreamsPart(config)
        self._envs = EnvsPart(config, link, self.status, self.metrics, self.tracked)
        self._replay = ReplayPart(config, link, self.folder, self.status, self._envs)
        self._parts = Parts()
        self._parts.register(self.tracked, streams, self.status, self.metrics, self._envs, self._replay)

        # 2. Start them from the newest checkpoint that all accept.
        link.heartbeat.beat(Phase.SAVING)
        self._checkpoints = Checkpoints(self.folder, link.send)
        self._restored = self._parts.restore(self._checkpoints, expected=task.expects_checkpoint)
        if self._restored and not task.probe:  # An only checkpoint gets its copy back.
            self._checkpoints.keep_only(max(len(self._checkpoints.steps()), config.checkpoint.keep))

        # 3. Make what saves the parts, and what observes them.
        self.trail = Trail(self.folder.trail, self.step, self._parts.fingerprints)
        if task.is_mended:
            self.trail.erase()
        snapshots = Snapshots(link, self.folder, self.tracked.weights, self._envs.with_env_state)
        self.saver = Saver(
            config, link, self.status, self._parts, self._checkpoints, snapshots, self.metrics, self.trail
        )
        self.status.on_stop_in_turn = self.saver.stop_in_turn
        self.probe: Probe | None = None
        if task.probe:
            self.probe = Probe(
                config, link, self.status, self.saver, self.tracked, self.trail, self.metrics, self.settings
            )
            self._envs.probe = self.probe
            self._replay.probe = self.probe
        self._turn_began = math.inf
        self._progress_due = 0.0

        # 4. Seed the global streams, so that the caller's setup draws the same numbers at every start.
        streams.seed()
        link.heartbeat.set_step(self.step)
        self.beat()

    @property
    def step(self) -> int:
        """The steps that the run has taken so far."""
        return self.status.step

    @property
    def total_steps(self) -> int:
        """The step at which the run ends, which is train.steps."""
        return self.status.total_steps

    @property
    def is_resumed(self) -> bool:
        """Whether this start goes on from a checkpoint."""
        return self.status.is_resumed

    @property
    def device(self) -> Any:
        """The torch device that budget.gpus gives, set up so that results repeat."""
        from harness.job import devices

        return devices.prepare(self.config.budget.gpus)

    def track(self, **values: Any) -> None:
        """Keeps `values` in every checkpoint, by name. After a restart, this call restores them in place."""
        self.tracked.add(values, caller=sys._getframe(1))

    def steps(self) -> Iterator[int]:
        """Yields the step at each turn's start, until train.steps. Checkpoints fall between turns.

        A step is one step of one of `envs()`. With no such envs, it is what `advance` says, or else a turn.
        """
        self.begin()
        if self.config.agent.uses_env_spaces:
            self.trail.watch_variables(sys._getframe(1))
        status = self.status
        while self._between_turns():
            status.is_in_turn = True
            status.was_counted = False
            yield status.step
            if status.counts_turns and not status.was_counted:
                status.advance(1)
        self.saver.save("end")
        self.link.heartbeat.beat(Phase.CLOSING)

    def advance(self, steps: int) -> None:
        """Counts so many `steps` that were taken outside `envs()`."""
        self.status.advance(steps)

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Logs numbers by name, from the mapping `values` and from the keywords.

        Each name is a column of metrics.csv, and each row has its mean since the row before.
        """
        status = self.status
        if status.has_begun or not status.is_resumed:  # The checkpoint has what the first setup logged.
            self.metrics.add({**values, **more} if values else more)
        status.beat()

    def finish(self, reason: str = "Its own code ended it.") -> None:
        """Ends the run as done, after this turn. The first `reason` that is given goes into run.json."""
        self.status.finish(str(reason))

    def beat(self) -> None:
        """Gives a sign of life, for code that may go train.timeout_s with no env step, log or update."""
        self.status.beat()

    def updated(self) -> None:
        """Gives a sign of life, and tells the probe of an update. A torch optimizer's step calls it."""
        self.status.beat()
        if self.probe:
            self.probe.updated()

    def inexact(self, reason: str) -> None:
        """Says that a restart may change this run's result. `reason` tells the user why."""
        self.status.inexact(reason)

    def will_grow(self, size_bytes: int) -> None:
        """Tells the plan of `size_bytes` that fill up only after the probe, in memory and in checkpoints."""
        if self.probe:
            self.probe.will_grow(size_bytes)

    # These hand over to the parts for reinforcement learning.

    def envs(self) -> "Envs":
        """Returns the envs of `env.*` and `train.envs`, as one Gymnasium VectorEnv."""
        return self._envs.vector()

    def replay(
        self,
        columns: "Mapping[str, Column] | None" = None,
        *,
        capacity: int | None = None,
        priorities: tuple[float, float] | None = None,
    ) -> "Replay":
        """Returns the store that every step of the envs goes into.

        `columns` are kept with each step too. Without a `capacity`, the plan chooses one. `priorities` is
        alpha and beta, for prioritized samples.
        """
        return self._replay.open(columns or {}, capacity, priorities)

    def log_episode(self, total_reward: float, length: int) -> None:
        """Logs the `total_reward` and the `length` of an episode that was played outside `envs()`."""
        self.metrics.add_episodes(self.status.step, [float(total_reward)], [int(length)])

    def collector(self) -> "Collector":
        """Returns the envs as flat arrays, with a step and a reset as two calls."""
        return self._envs.collector()

    def close_envs(self) -> None:
        self._envs.close()

    # The rest is for a loop that needs more control, as the harness's own and RLlib's do.

    @property
    def end_reason(self) -> str | None:
        """Why the run ended before train.steps, if it did."""
        return self.status.end_reason

    @property
    def inexact_reasons(self) -> list[str]:
        return self.status.inexact_reasons

    @property
    def was_stopped(self) -> bool:
        """Whether a stop has kept the run from coming to its end."""
        is_unfinished = self.status.is_in_turn or self.saver.is_sealed or not self.status.is_over
        return self.link.stop_asked and is_unfinished

    def define_weights(self, weights: Callable[[], Weights]) -> None:
        """Lets `weights` give what `weights_sha256` covers and a policy holds, in place of all modules."""
        self.tracked.own_weights = weights

    def track_archive(self, save: Callable[[], bytes], load: Callable[[bytes], None]) -> None:
        """Keeps another tool's own checkpoint, a zip file that `save` gives. A restart calls `load` now."""
        self.saver.archive = save
        if self.is_resumed:
            load(self._restored["files"][ARCHIVE])

    def begin(self) -> None:
        """Ends the setup, and with it the restore. `steps` calls it."""
        if self.status.has_begun:
            return
        # 5. The setup has restored each tracked object, the pool and the sampler, as it asked for them.
        # 6. Restore the attributes, closures and globals that the tracked objects reach.
        self._envs.end_setup()
        weights = self.tracked.end_setup()
        if self.probe:
            self.probe.begin(weights)
        if self.link.task.only_begins:
            self._leave_untrained(weights)

        # 7. Tell the supervisor.
        self._announce()

        # 8. Restore the gradients, and last the global streams, on which all of the above may have drawn.
        self._parts.begin()
        self._restored = {}

    def save(self, reason: str) -> int:
        """Writes a checkpoint now, so all that is tracked must be whole. `reason` goes into the events.

        Returns its size, or 0 if the newest checkpoint is already of this step.
        """
        return self.saver.save(reason)

    def reload(self) -> None:
        """Puts the newest checkpoint back into what is tracked, as a restart would."""
        self.tracked.reload(self.saver.read_newest())

    def close(self, *, draft: bool = False) -> None:
        """Ends a run that is done. What was logged since the last row gets one, which a longer run drops.

        A loop that was left inside a turn gets its last checkpoint here. With `draft`, that counts only once
        the script has exited with 0.
        """
        status = self.status
        if status.is_in_turn:
            if self.probe:
                self.probe.save_and_reload()
                self.probe.conclude()
            if status.counts_turns and not status.was_counted:
                status.advance(1)
            self.finish(LEFT_ITS_LOOP)
            self.saver.save("end", draft=draft)
        self.metrics.close(status.step)

    def _between_turns(self) -> bool:
        """Writes what is due after a turn, and says whether another follows."""
        status = self.status
        step = status.step
        if status.is_quiet():
            status.turn_step = step
            self.metrics.reported_step = step
            return True
        saver = self.saver
        status.quiet_until_step = 0
        steps = range(status.turn_step + 1, step + 1)
        status.turn_step = step
        status.is_in_turn = False

        if due(self.metrics.unreported(step), self.config.train.log_every_steps):
            self.metrics.write_row(step)
        self.metrics.reported_step = step
        now = time.monotonic()
        if steps:
            self._follow_trail(now)
            saver.keep_snapshot()
        saver.after_turn(steps, now - self._turn_began)

        is_over = status.is_over
        if self.probe and self.probe.has_seen_enough(is_over):
            self.probe.conclude()
        if is_over and not saver.is_sealed:
            return False
        if self.link.stop_asked or 0 < self.link.task.stop_at <= step:
            saver.stop_between_turns(is_over)
        elif not self.probe:
            saver.before_turn(steps, now)

        if now >= self._progress_due and not saver.is_sealed:
            self.metrics.flush()
            self.link.send(messages.Progressed(recent_return=self.metrics.recent_return))
            self._progress_due = now + PROGRESS_EVERY_S
        self.link.heartbeat.beat(Phase.WORKING)
        self._turn_began = time.monotonic()
        status.quiet_until_step = self._next_due_step()
        status.quiet_until_s = self._turn_began + QUIET_S
        if not status.inexact_reasons:
            status.quiet_until_s = min(status.quiet_until_s, self.trail.next_mark_s)
        return True

    def _next_due_step(self) -> int:
        """Returns the first step after which there may be anything to do, but for what the clock brings."""
        if self.probe or self.trail.is_dense:
            return 0
        config = self.config
        step = self.status.step
        intervals = (
            config.train.log_every_steps,
            config.eval_every_steps,
            config.checkpoint.every_steps,
            config.checkpoint.snapshot_every_steps,
        )
        steps = [next_due(step, every_steps) for every_steps in intervals if every_steps]
        steps += [self.status.total_steps, self.link.task.stop_at, self.trail.next_compared_step]
        return int(min([self.saver.watched_from, *(each for each in steps if each > step)]))

    def _follow_trail(self, now: float) -> None:
        """Leaves a mark on the trail, or compares with the mark that an earlier process left here."""
        status = self.status
        if status.inexact_reasons or (self.probe and not self.probe.is_rehearsing):
            return
        difference = self.trail.after_turn(status.step, now)
        if difference:
            where = "in the probe" if self.probe else f"by step {status.step:,}"
            status.inexact(f"After a restart, {where}, {difference}")

    def _announce(self) -> None:
        """Tells the supervisor how this machine computes, and what was restored."""
        config = self.config
        setting = provenance.setting(
            config.train.threads,
            config.budget.gpus,
            convolves=self.tracked.convolves,
            only_draws=config.is_compiled,
        )
        self.link.send(messages.Setting(setting=setting))
        self.link.send(messages.Restored(**summarize(self._restored), inexact_reasons=self.inexact_reasons))

    def _leave_untrained(self, weights: Weights) -> NoReturn:
        """Writes the untrained state as checkpoint 0, for a fork, and ends the process."""
        self._checkpoints.write(0, self.tracked.untrained_state(weights))
        self.link.send(messages.Finished())
        self.close_envs()
        leave(0)


def _become_portable(config: schema.Config) -> None:
    """Has torch compute alike on every CPU, from whenever it is imported."""

    def replace_operations(_: object) -> None:
        from harness.job import portable_torch

        portable_torch.install(config.train.threads - 1)

    portable.require_in_effect()
    if not config.is_compiled:
        wrapt.register_post_import_hook(replace_operations, "torch")
