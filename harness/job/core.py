"""One start of a run: it restores what is tracked, counts steps, and saves between two turns.

Nothing here that affects learning reads a clock or depends on when a checkpoint falls.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from harness import seeds, streams, trees
from harness.config import schema
from harness.config.values import due
from harness.envs.pool import EnvPool
from harness.errors import Corrupt, Refused
from harness.job import collector
from harness.job.collector import Collector
from harness.job.metrics import Metrics
from harness.job.probe import Probe
from harness.job.replay import Column, Replay
from harness.job.settings import Settings
from harness.job.state import Tracked
from harness.job.timing import CheckpointTiming
from harness.replay.layout import Layout
from harness.replay.segments import Damaged
from harness.replay.store import Store
from harness.runs.checkpoints import ARCHIVE, Checkpoints, summarize
from harness.runs.folder import RunFolder
from harness.trees import State
from harness.worker import messages, provenance
from harness.worker.heartbeat import Phase
from harness.worker.link import Link, Stopped

if TYPE_CHECKING:
    from harness.job.vector import Envs

PROGRESS_EVERY_S = 0.5
MAX_REASONS = 10
WHOLE_NUMBERS = (int, np.integer)
LEFT_ITS_LOOP = "The script left its loop."

Weights = dict[str, np.ndarray]


class Job:
    """Get it from `harness.job.current()`. Whoever makes one holds the run's writer's lock."""

    def __init__(self, link: Link) -> None:
        self.link, self.config = link, schema.validate(link.task.config)
        self.folder = RunFolder(Path(link.task.folder))
        self.seed, self.total_steps = self.config.seed, self.config.train.steps
        self.settings = Settings(getattr(self.config.agent, "settings", {}))
        self.metrics = Metrics(self.folder)
        self.probe = Probe(self) if link.task.probe else None
        self._tracked, self._checkpoints = Tracked(), Checkpoints(self.folder, link.send)
        self._callers: dict[str, FrameType] = {}  # for each tracked name, where it is a variable too
        self._weights: Callable[[], Weights] | None = None
        self._archive: Callable[[], bytes] | None = None
        self._collector: Collector | None = None
        self._replay: Replay | None = None
        self._store: Store | None = None
        self._has_begun = self.is_in_turn = self._was_counted = False
        self._save_reason: str | None = None
        self._progress_due = 0.0

        link.heartbeat.beat(Phase.SAVING)
        self._restored = (
            self._checkpoints.restore(self._load_files, expected=link.task.expects_checkpoint) or {}
        )
        if not self._restored:
            self._store = None
            self.metrics.begin()
        self.is_resumed = bool(self._restored)
        self.step = self._saved_step = self._turn_step = self._restored.get("step", 0)
        self.end_reason: str | None = self._restored.get("end_reason")
        self.inexact_reasons: list[str] = self._restored.get("inexact_reasons", [])
        self._has_saved_end = bool(self.end_reason)
        self._timing = CheckpointTiming(self.config, link, self.step)
        streams.OWN.seed(seeds.derive(self.seed, seeds.Stream.GLOBAL))
        link.heartbeat.set_step(self.step)
        self.beat()

    @property
    def device(self) -> Any:
        """The torch device that budget.gpus gives, set up so that results repeat."""
        from harness.job import devices

        return devices.prepare(self.config.budget.gpus)

    def track(self, **values: Any) -> None:
        """Keeps these objects in every checkpoint. After a restart, this call restores them in place."""
        self._require_start("track")
        self._tracked.add(values, self._restored.get("tracked", {}))
        self._callers |= dict.fromkeys(values, sys._getframe(1))

    def envs(self) -> "Envs":
        """The envs of `env.*` and `train.envs`, as one Gymnasium VectorEnv."""
        return self._envs

    def replay(
        self,
        columns: Mapping[str, Column] | None = None,
        *,
        capacity: int | None = None,
        priorities: tuple[float, float] | None = None,
    ) -> Replay:
        """The store that every step of the envs goes into. Without a `capacity`, the plan chooses one.

        `columns` are kept with each step too. `priorities` is alpha and beta, for prioritized samples.
        """
        self._require_start("replay")
        if self._replay is not None:
            raise Refused("run.replay() was already called. Keep what it returned.")
        collecting, config = self.collector(), self.config
        fields = {name: column.field(name) for name, column in (columns or {}).items()}
        if not self._store:
            self._store = Store(
                self.folder.replay, collecting.pool.spec.layout(config, capacity or config.capacity, fields)
            )
            self._store.cut()
            collecting.store_into(self._store)
        self._replay = Replay(self, self._store, priorities, self._restored.get("sampler"))
        if config.agent.uses_env_spaces:
            self._replay.convert = self._envs.convert
        collecting.replay = self._replay
        if self.probe:
            self.probe.found |= {
                "fixed_capacity": capacity,
                "columns": self._store.layout.model_dump()["columns"],
            }
            self.probe.found["heap_bytes_each"] = self._replay.heap_bytes_each
        return self._replay

    def steps(self) -> Iterator[int]:
        """Yields the step at each turn's start, until train.steps. Checkpoints fall between turns.

        A step is one step of one of `envs()`. With no such envs, it is what `advance` says, or else a turn.
        """
        self.begin()
        while self._end_turn():
            self.is_in_turn, self._was_counted = True, False
            yield self.step
            if not (self._was_counted or self._collector):
                self.advance(1)
        self.save("end")
        self.link.heartbeat.beat(Phase.CLOSING)

    def advance(self, steps: int) -> None:
        """Counts steps that were taken outside `envs()`."""
        if not isinstance(steps, WHOLE_NUMBERS) or steps < 0:
            raise Refused(f"run.advance() takes a whole number of steps, and was given {steps!r}.")
        self.require_turn("run.advance()")
        self.step, self._was_counted = self.step + int(steps), True
        self.link.heartbeat.set_step(self.step)

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Each name is a column of metrics.csv, and each row has its mean since the row before."""
        if self._has_begun or not self.is_resumed:  # The checkpoint has what the first start logged.
            self.metrics.add({**values, **more} if values else more)
        self.beat()

    def log_episode(self, total_reward: float, length: int) -> None:
        """For an episode that was played outside `envs()`."""
        self.metrics.add_episode(self.step, float(total_reward), int(length))

    def finish(self, reason: str = "Its own code ended it.") -> None:
        """Ends the run as done, after this turn."""
        self.end_reason = self.end_reason or str(reason)

    def beat(self) -> None:
        """A sign of life, for code that may go train.timeout_s without an env step, a log or an update."""
        self.link.heartbeat.beat(
            Phase.WORKING if self.is_in_turn else Phase.CLOSING if self._has_begun else Phase.STARTING
        )

    def updated(self) -> None:
        """A sign of life that also tells the probe of an update. A torch optimizer's step calls it."""
        self.beat()
        if self.probe:
            self.probe.updated()

    def inexact(self, reason: str) -> None:
        """Says that a restart may change this run's result, and why."""
        if reason not in self.inexact_reasons:
            self.inexact_reasons = [*self.inexact_reasons, reason][:MAX_REASONS]
            self.link.send(messages.Inexact(step=self.step, reason=reason))

    def will_grow(self, size_bytes: int) -> None:
        """Tells the plan of memory that fills up only after the probe, and is in each checkpoint then."""
        if self.probe:
            self.probe.found["growth_bytes"] = self.probe.found.get("growth_bytes", 0) + int(size_bytes)

    # The rest is for a loop that needs more control, as the harness's own and RLlib's do.

    def collector(self) -> Collector:
        """The envs as flat arrays, with a step and a reset as two calls."""
        if not self._collector:
            self._require_start("envs")
            pool = EnvPool(self.config, collector.open_hosts(self.config, self.link), self.link)
            if self.probe:
                self.probe.try_envs(pool)
            if "envs" in self._restored:
                pool.load(self._restored["envs"])
            self._collector = Collector(self, pool, self._store)
            self.beat()
        return self._collector

    def define_weights(self, weights: Callable[[], Weights]) -> None:
        """What `weights_sha256` covers and a policy is made of, in place of all tracked modules."""
        self._weights = weights

    def track_archive(self, save: Callable[[], bytes], load: Callable[[bytes], None]) -> None:
        """For another tool's own checkpoint, as one zip file."""
        self._archive = save
        if self.is_resumed:
            load(self._restored["files"][ARCHIVE])

    def begin(self) -> None:
        """Ends the setting up. `steps` calls it."""
        if self._has_begun:
            return
        if "_envs" in vars(self):
            self._envs.track_spaces()
        if untracked := sorted(self._restored.get("tracked", {}).keys() - self._tracked.values.keys()):
            raise Refused(
                f"The checkpoint has {untracked[0]}, which this start has not tracked. Track it always."
            )
        self._callers = {name: frame for name, frame in self._callers.items() if self._is_bound(name)}
        self._unbounded = self._restored.get("unbounded", [*trees.non_finite(self._capture()[1])])
        self.link.send(
            messages.Setting(setting=provenance.setting(self.config.train.threads, self.config.budget.gpus))
        )
        self.link.send(messages.Restored(**summarize(self._restored), inexact_reasons=self.inexact_reasons))
        if "streams" in self._restored:
            streams.load(self._restored["streams"])
        self._has_begun, self._restored = True, {}

    def require_turn(self, what: str) -> None:
        if not self.is_in_turn:
            raise Refused(
                f"{what} belongs inside `for step in run.steps():`. Outside it, a restart would do it again."
            )

    def save_soon(self, reason: str) -> None:
        self._save_reason = self._save_reason or reason

    def save(self, reason: str, *, draft: bool = False) -> int:
        """A checkpoint now, so all that is tracked must be whole. Returns its size, or 0 if none was due."""
        is_news = self.step != self._saved_step or (self.end_reason and not self._has_saved_end)
        if not (is_news and self.step):
            return 0
        self.link.heartbeat.beat(Phase.SAVING)
        state = self._state()
        size = self._checkpoints.draft(state, {ARCHIVE: self._archive()} if self._archive else None)
        if not draft:
            self._checkpoints.publish(self.step)
        self._saved_step, self._has_saved_end = self.step, bool(self.end_reason)
        self.link.send(messages.Checkpointed(**summarize(state), reason=reason, bytes=size, draft=draft))
        if not draft:
            self._drop_old()
        self.beat()
        return size

    def reload(self) -> None:
        """Puts the newest checkpoint back into what is tracked, as a restart would."""
        self._tracked.restore(self._checkpoints.read(self._saved_step)["tracked"])

    def close(self, *, draft: bool = False) -> None:
        """After a run that is done. What was logged since the last row gets one, which a longer run drops."""
        if self.probe and self.is_in_turn:
            self.probe.rehearse_restart()
            self.probe.conclude()
        if self.is_in_turn:
            if not (self._was_counted or self._collector):
                self.advance(1)
            self.finish(LEFT_ITS_LOOP)
            self.save("end", draft=draft)
        self.metrics.close(self.step)

    @property
    def was_stopped(self) -> bool:
        return self.link.stop_asked and (self.is_in_turn or not self._is_over)

    def close_envs(self) -> None:
        if self._collector:
            self._collector.pool.close()

    def spoil(self, damage: Damaged) -> None:
        """Sets aside every checkpoint that needs the damaged replay data."""
        for step in reversed(self._checkpoints.steps()):
            try:
                if damage.touches(self._checkpoints.spans(step)):
                    self._checkpoints.reject(step, damage)
            except Corrupt as problem:
                self._checkpoints.reject(step, problem)

    @cached_property
    def _envs(self) -> "Envs":
        from harness.job.vector import Envs  # A job with no envs is spared Gymnasium.

        envs = Envs(self)
        self.beat()
        return envs

    @property
    def _is_over(self) -> bool:
        return self.step >= self.total_steps or bool(self.end_reason)

    def _end_turn(self) -> bool:
        """Writes what is due, and says whether another turn follows."""
        steps, self._turn_step, self.is_in_turn = range(self._turn_step + 1, self.step + 1), self.step, False
        if due(self.metrics.unreported(self.step), self.config.train.log_every_steps):
            self.metrics.write_row(self.step)
        self.metrics.reported_step = self.step
        if self.probe and self.probe.has_seen_enough(self._is_over):
            self.probe.conclude()
        if self._is_over:
            return False
        if self.link.stop_asked:
            self.save("stop")
            raise Stopped
        if steps and not self.probe and (reason := self._timing.reason(steps) or self._save_reason):
            self._save_reason = None
            self.save(reason)
        if (now := time.monotonic()) >= self._progress_due:
            self.metrics.flush()
            self.link.send(messages.Progressed(recent_return=self.metrics.recent_return))
            self._progress_due = now + PROGRESS_EVERY_S
        self.link.heartbeat.beat(Phase.WORKING)
        return True

    def _is_bound(self, name: str) -> bool:
        return self._callers[name].f_locals.get(name) is self._tracked.values[name]

    def _capture(self) -> tuple[State, Weights]:
        for name in (name for name, frame in self._callers.items() if name in frame.f_locals):
            if not self._is_bound(name):
                raise Refused(
                    f"The variable {name} is no longer the object that was tracked, so a restart would "
                    "lose it. Change it in place, as with += or load_state_dict(), or keep it in a dict."
                )
        captured = self._tracked.capture()
        return captured.tree, (self._weights or captured.weights)()

    def _state(self) -> State:
        tracked, weights = self._capture()
        state = {"step": self.step, "tracked": tracked, "weights": weights, "unbounded": self._unbounded}
        state |= {"streams": streams.save(), "end_reason": self.end_reason}
        state |= {"inexact_reasons": self.inexact_reasons, **self.metrics.save()}
        if self._collector:
            state["envs"] = self._collector.pool.save()
        if self._replay is not None:
            state |= self._replay.save()
        return state

    def _load_files(self, state: State) -> None:
        """Raises Corrupt if the files are not as this checkpoint needs them."""
        if "replay" in state:
            self._store = Store(self.folder.replay, Layout.model_validate(state["replay"]["layout"]))
            self._store.load(state["replay"])
        self.metrics.load(state)
        if self._store:
            self._store.cut()

    def _drop_old(self) -> None:
        self._checkpoints.keep_only(self.config.checkpoint.keep)
        if not self._store:
            return
        for step in self._checkpoints.steps():
            try:
                self._store.release(self._checkpoints.spans(step))
            except Corrupt as problem:
                self._checkpoints.reject(step, problem)
            else:
                return

    def _require_start(self, method: str) -> None:
        if self._has_begun:
            raise Refused(f"Call run.{method}() before run.steps(), so that a restart comes to it first.")
