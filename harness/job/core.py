"""One start of a run: it restores what is tracked, counts steps, and saves between two turns.

Nothing here that affects learning reads a clock or depends on when a checkpoint falls.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from types import FrameType, MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import wrapt

from harness.config import schema
from harness.config.values import due
from harness.errors import Corrupt, Refused
from harness.job import collector, seeding
from harness.job.collector import Collector
from harness.job.metrics import Metrics
from harness.job.probe import Probe
from harness.job.replay import Column, Replay
from harness.job.restoring import Restoring
from harness.job.saving import Saver
from harness.job.settings import Settings
from harness.job.state import Tracked, gradients
from harness.job.trail import Trail, digest
from harness.replay import opening
from harness.replay.store import Findings, Store
from harness.storage import policies
from harness.storage.checkpoints import ARCHIVE, Checkpoints, summarize, without_plain_state
from harness.storage.folder import RunFolder
from harness.util import seeds, streams, trees
from harness.util.trees import State
from harness.worker import portable, provenance
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link, leave

if TYPE_CHECKING:
    from harness.job.vector import Envs

PROGRESS_EVERY_S = 0.5
MAX_REASONS = 10
WHOLE_NUMBERS = (int, np.integer)
LEFT_ITS_LOOP = "The script left its loop."
LOST_REMEDY = (
    "Keep it as plain data, or give its owner state_dict() and load_state_dict(). If training does not "
    "depend on it, name it to job.leave_out()."
)

Weights = dict[str, np.ndarray]


class Job:
    """Get it from `harness.job.current()`. Whoever makes one holds the run's writer's lock."""

    def __init__(self, link: Link) -> None:
        self.link, self.config = link, schema.validate(link.task.config)
        if self.config.train.portable:
            portable.require_in_effect()
            if not self.config.is_compiled:
                wrapt.register_post_import_hook(
                    partial(_make_torch_portable, self.config.train.threads), "torch"
                )
        self.folder = RunFolder(Path(link.task.folder))
        self.seed, self.total_steps = self.config.seed, self.config.train.steps
        self.settings = Settings(getattr(self.config.agent, "settings", {}))
        self.metrics = Metrics(self.folder)
        self.probe = Probe(self) if link.task.probe else None
        self._tracked, self._checkpoints = Tracked(), Checkpoints(self.folder, link.send)
        self._callers: dict[str, FrameType] = {}  # for each tracked name, where it is a variable too
        self._weights: Callable[[], Weights] | None = None
        self._collector: Collector | None = None
        self._replay: Replay | None = None
        self._has_begun = self.is_in_turn = self._was_counted = False
        self._progress_due = 0.0

        (saving := partial(link.heartbeat.beat, Phase.SAVING))()
        files = Restoring(self.folder, self.metrics, saving, thorough=link.task.check_replay)
        self._restored = self._checkpoints.restore(files.load, expected=link.task.expects_checkpoint) or {}
        if not self._restored:
            self.metrics.begin()
        self.is_resumed = bool(self._restored)
        self.step = self._turn_step = self._snapshot_step = self._restored.get("step", 0)
        self.end_reason: str | None = self._restored.get("end_reason")
        self.inexact_reasons: list[str] = self._restored.get("inexact_reasons", [])
        self._saver = Saver(self, self._checkpoints, self._state, self._drop_old)
        self._start_step, self._turn_began = self.step, math.inf
        self.trail = Trail(self.folder.trail, self.step, self._fingerprints)
        if link.task.is_mended:
            self.trail.erase()
        self._store = self._watched(files.store) if files.store else None
        self._mended(files.findings)
        for name in files.lost_tables:
            self.inexact(
                f"{name} and its copy were both damaged, so it lacks its rows up to step {self.step:,}."
            )
        if self.is_resumed and not self.probe:
            self._checkpoints.keep_only(max(len(self._checkpoints.steps()), self.config.checkpoint.keep))
        self._seed_streams()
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
        self._tracked.add(values, self._restored.get("tracked", {}), self._found())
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
            layout = collecting.pool.spec.layout(config, capacity or config.capacity, fields)
            self._store = self._watched(Store(self.folder.replay, layout))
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
        if self.config.agent.uses_env_spaces:
            self.trail.watch_variables(sys._getframe(1))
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
        self.metrics.add_episodes(self.step, [float(total_reward)], [int(length)])

    def finish(self, reason: str = "Its own code ended it.") -> None:
        """Ends the run as done, after this turn."""
        self.end_reason = self.end_reason or str(reason)

    def beat(self) -> None:
        """A sign of life, for code that may go train.timeout_s without an env step, a log or an update."""
        self.link.heartbeat.beat(
            Phase.WORKING if self.is_in_turn else Phase.CLOSING if self._has_begun else Phase.STARTING
        )
        if self.link.stop_asked and self.is_in_turn:
            self._saver.stop_in_turn(self._turn_step)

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
            pool = collector.open_pool(self.config, self.link)
            if self.probe:
                self.probe.try_envs(pool)
            if "envs" in self._restored:
                pool.load(self._restored["envs"])
            self._collector = Collector(self, pool, self._store)
            self.beat()
        return self._collector

    @property
    def tracked(self) -> Mapping[str, Any]:
        """The tracked objects, by name."""
        return MappingProxyType(self._tracked.values)

    def retrack(self, **values: Any) -> None:
        """Tracks objects at any time, in place of any that have the same names.

        Before the loop, they are restored as by `track`.
        """
        self._tracked.replace(values)
        for name in values:
            self._callers.pop(name, None)
        self._tracked.restore_some(values, self._restored.get("tracked", {}), self._found())

    def pass_over(self, *objects: Any) -> None:
        """For objects whose state the caller saves. What is tracked may refer to them, and not save them."""
        self._tracked.passed_over.extend(objects)

    def define_weights(self, weights: Callable[[], Weights]) -> None:
        """What `weights_sha256` covers and a policy is made of, in place of all tracked modules."""
        self._weights = weights

    def track_archive(self, save: Callable[[], bytes], load: Callable[[bytes], None]) -> None:
        """For another tool's own checkpoint, as one zip file."""
        self._saver.archive = save
        if self.is_resumed:
            load(self._restored["files"][ARCHIVE])

    def expect_updates(self, every_steps: int, late_steps: int = 0) -> None:
        """For updates that may be long. A stop in one then falls back on the state just before it."""
        self._saver.long_turns.expect(self.step, every_steps, late_steps)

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
        if self._early_parameters:
            self._early_parameters.refuse_any_of(self._tracked.capture().parameters())
        seeding.catch_up()
        self._tracked.begin(self._found())
        for reason in self._tracked.lost:
            self.inexact(f"{reason} {LOST_REMEDY}")
        weights = self._present_weights()
        self._unbounded = self._restored.get("unbounded", [*trees.non_finite(weights)])
        if self.probe:
            self.probe.begin(weights)
        if self.link.task.only_begins:
            self._leave_untrained(weights)
        # A lazy layer has no weights at the first start, and every start must take the same fingerprint.
        convolves = any(array.ndim > 2 for array in without_plain_state(weights).values())
        self._convolves = self._restored.get("convolves", convolves)
        config = self.config
        setting = provenance.setting(
            config.train.threads, config.budget.gpus, convolves=self._convolves, only_draws=config.is_compiled
        )
        self.link.send(messages.Setting(setting=setting))
        self.link.send(messages.Restored(**summarize(self._restored), inexact_reasons=self.inexact_reasons))
        if self._restored.get("gradients"):
            gradients.load(self._tracked.capture().parameters(), self._restored["gradients"])
        if "streams" in self._restored:
            streams.load(self._restored["streams"])
        self._has_begun, self._restored = True, {}

    def require_turn(self, what: str) -> None:
        if not self.is_in_turn:
            raise Refused(
                f"{what} belongs inside `for step in run.steps():`. Outside it, a restart would do it again."
            )

    def save_soon(self, reason: str) -> None:
        self._saver.wish = self._saver.wish or reason

    def save(self, reason: str, *, draft: bool = False) -> int:
        """A checkpoint now, so all that is tracked must be whole. Returns its size, or 0 if none was due."""
        self._keep_snapshot()
        return self._saver.save(reason, draft=draft)

    def reload(self) -> None:
        """Puts the newest checkpoint back into what is tracked, as a restart would."""
        state = self._checkpoints.read(self._saver.step)
        self._tracked.restore({name: tree for name, tree in state["tracked"].items() if name in self.tracked})
        self._tracked.restore_found(state["found"])

    def close(self, *, draft: bool = False) -> None:
        """After a run that is done. What was logged since the last row gets one, which a longer run drops."""
        if self.probe and self.is_in_turn:
            self.probe.reload()
            self.probe.conclude()
        if self.is_in_turn:
            if not (self._was_counted or self._collector):
                self.advance(1)
            self.finish(LEFT_ITS_LOOP)
            self.save("end", draft=draft)
        self.metrics.close(self.step)

    @property
    def is_at_mended_start(self) -> bool:
        """Mended code may play the episodes under way otherwise. That ends them, in `reproduce` too."""
        return self.link.task.is_mended and self.step == self._start_step

    @property
    def was_stopped(self) -> bool:
        return self.link.stop_asked and (self.is_in_turn or self._saver.is_sealed or not self._is_over)

    def close_envs(self) -> None:
        if self._collector:
            self._collector.pool.close()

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
        self.metrics.reported_step, now = self.step, time.monotonic()
        if steps:
            self._follow_trail(now)
            self._keep_snapshot()
        self._saver.after_turn(steps, now - self._turn_began)
        if self.probe and self.probe.has_seen_enough(self._is_over):
            self.probe.conclude()
        if self._is_over and not self._saver.is_sealed:
            return False
        if self.link.stop_asked or 0 < self.link.task.stop_at <= self.step:
            self._saver.stop_between_turns(self._is_over)
        elif not self.probe:
            self._saver.before_turn(steps, now)
        if now >= self._progress_due and not self._saver.is_sealed:
            self.metrics.flush()
            self.link.send(messages.Progressed(recent_return=self.metrics.recent_return))
            self._progress_due = now + PROGRESS_EVERY_S
        self.link.heartbeat.beat(Phase.WORKING)
        self._turn_began = time.monotonic()
        return True

    def _seed_streams(self) -> None:
        config = self.config
        mixes = config.train.mix_seeds and config.has_foreign_code
        is_new_script = config.agent.uses_env_spaces and not self.is_resumed
        self._early_parameters = seeding.EarlyParameters() if mixes and is_new_script else None
        streams.OWN.seed(seeds.derive(self.seed, seeds.Stream.GLOBAL))
        seeding.mix_with(self.seed if mixes else None)
        if config.budget.gpus:
            wrapt.register_post_import_hook(partial(seeding.seed_gpu, self.seed), "torch")

    def _leave_untrained(self, weights: Weights) -> NoReturn:
        search = self._tracked.search()
        found = {"changed": {path: slot.stored() for path, slot in search.slots.items()}}
        state = {"step": 0, "tracked": search.tree, "found": found, "weights": weights}
        self._checkpoints.write(0, state | {"unbounded": self._unbounded})
        self.link.send(messages.Finished())
        self.close_envs()
        leave(0)

    def _keep_snapshot(self) -> None:
        """Before any checkpoint of the same step, so that no restart passes one over."""
        if every_steps := self.config.checkpoint.snapshot_every_steps:
            steps, self._snapshot_step = range(self._snapshot_step + 1, self.step + 1), self.step
            if due(steps, every_steps) and not (self.probe or self._saver.is_sealed):
                self.link.heartbeat.beat(Phase.SAVING)
                pool = self._collector.pool if self._collector else None
                policy = policies.Policy(
                    self._present_weights(),
                    self.step,
                    statistics=pool.statistics() if pool else {},
                    env_state=pool.lasting_state() if pool else None,
                    holds_env_state=True,
                )
                policies.keep_snapshot(self.folder, policy)

    def _follow_trail(self, now: float) -> None:
        if self.inexact_reasons or (self.probe and not self.probe.is_rehearsing):
            return
        if difference := self.trail.after_turn(self.step, now):
            self.inexact(
                f"After a restart, {'in the probe' if self.probe else f'by step {self.step:,}'}, {difference}"
            )

    def _fingerprints(self) -> dict[str, int]:
        """Tracked numbers may be a clock's readings, so they count only where no array is tracked."""
        found = {"train.steps": self.total_steps}
        if self._collector:
            found["envs"] = self._collector.pool.fingerprint()
        if self._weights:
            return found | {"weights": digest(without_plain_state(self._weights()))}
        captured = self._tracked.capture()
        if captured.networks:
            found["weights"] = digest(captured.weights())
        return found | {"tracked": digest(trees.split(captured.tree)[1] or captured.tree)}

    def _watched(self, store: Store) -> Store:
        store.on_mended, store.beat = self._mended, partial(self.link.heartbeat.beat, Phase.WORKING)
        return store

    def _mended(self, found: Findings) -> None:
        if found.texts:
            self.link.send(
                messages.Repaired(step=self.step, files=found.texts[:MAX_REASONS], lost=found.lost)
            )
        if found.lost:
            self.inexact(
                f"From step {self.step:,} it went on without {found.lost:,} transitions that "
                "damage had taken."
            )

    def _is_bound(self, name: str) -> bool:
        return self._callers[name].f_locals.get(name) is self._tracked.values[name]

    def _found(self) -> State:
        """Returns the attributes and variables to restore. New steps or code may set other numbers."""
        found = self._restored.get("found", {})
        is_same_setup = self._restored.get("total_steps") == self.config.train.steps
        if is_same_setup and not self.link.task.is_mended:
            return found
        return found | {"numbers": {}}

    def _present_weights(self) -> Weights:
        for name in (name for name, frame in self._callers.items() if name in frame.f_locals):
            if not self._is_bound(name):
                raise Refused(
                    f"The variable {name} is no longer the object that was tracked, so a restart would "
                    "lose it. Change it in place, as with += or load_state_dict(), or keep it in a dict."
                )
        return self._weights() if self._weights else self._tracked.capture().weights()

    def _state(self) -> State:
        weights = self._present_weights()
        search = self._tracked.search()
        state = {
            "step": self.step,
            "total_steps": self.config.train.steps,
            "tracked": search.tree,
            "found": self._tracked.found(search),
            "weights": weights,
            "unbounded": self._unbounded,
            "convolves": self._convolves,
            "gradients": gradients.save(search.parameters()),
            "streams": streams.save(),
            "end_reason": self.end_reason,
        }
        state |= {"inexact_reasons": self.inexact_reasons, **self.metrics.save()}
        if self._collector:
            state |= {"envs": self._collector.pool.save(), "statistics": self._collector.pool.statistics()}
        if self._replay is not None:
            state |= self._replay.save()
        return state

    def _drop_old(self) -> None:
        self._checkpoints.keep_only(1 if self.probe else self.config.checkpoint.keep)
        self.trail.saved(self._checkpoints.steps()[0])
        if not self._store:
            return None
        for step in self._checkpoints.steps():
            try:
                return opening.release(self.folder.replay, self._store, self._checkpoints.spans(step))
            except Corrupt as problem:
                self._checkpoints.set_aside(step, problem)

    def _require_start(self, method: str) -> None:
        if self._has_begun:
            raise Refused(f"Call run.{method}() before run.steps(), so that a restart comes to it first.")


def _make_torch_portable(threads: int, _: object) -> None:
    from harness.job import portable_torch

    portable_torch.install(threads - 1)
