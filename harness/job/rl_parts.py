"""The two parts that reinforcement learning adds to a job: the envs and the replay.

Each is idle until `run.envs()` or `run.replay()` opens it.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from harness.config.schema import Config
from harness.envs.pool import EnvPool
from harness.envs.spec import Interface
from harness.errors import Corrupt, Refused
from harness.job import env_trials
from harness.job.collector import Collector, open_pool
from harness.job.metrics import Metrics
from harness.job.parts import Part
from harness.job.probe import Probe
from harness.job.replay import Column, Replay
from harness.job.status import Status
from harness.job.tracking import TrackedPart
from harness.replay import opening
from harness.replay.store import Findings, Store
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy
from harness.util.trees import State
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link

if TYPE_CHECKING:
    from harness.job.vector import Envs

MAX_NAMED_FILES = 10


class EnvsPart(Part):
    def __init__(
        self, config: Config, link: Link, status: Status, metrics: Metrics, tracked: TrackedPart
    ) -> None:
        self.probe: Probe | None = None
        self.restored_store: Store | None = None  # It takes every step, from the first after a restart.
        self._config = config
        self._link = link
        self._status = status
        self._metrics = metrics
        self._tracked = tracked
        self._saved_pool: State | None = None
        self._collector: Collector | None = None
        self._vector: Envs | None = None

    def start(self, state: State) -> None:
        if "envs" in state:
            self._saved_pool = state["envs"]

    def collector(self) -> Collector:
        """Returns the collector. The first call opens the pool, and gives it its saved state."""
        if self._collector:
            return self._collector
        self._status.require_setup("envs")
        pool = open_pool(self._config, self._link)
        if self.probe:
            self.probe.pool = pool
            if not self._status.is_resumed:  # After a restart, the envs must be as a restart makes them.
                env_trials.run(pool, self._config, self.probe, self._status)
        if self._saved_pool is not None:
            pool.load(self._saved_pool)
        self._collector = Collector(
            pool, self.restored_store, self._config, self._link, self._status, self._metrics, self.probe
        )
        self._status.counts_turns = False
        self._status.beat()
        return self._collector

    def vector(self) -> "Envs":
        """Returns the envs as one Gymnasium VectorEnv."""
        if self._vector is None:
            from harness.job.vector import Envs  # A job with no envs does not import Gymnasium.

            # The calls that a fork makes of its untrained envs must not count as already made.
            keeps_answers = not self._link.task.only_begins
            vector = Envs(self.collector(), self._config, self._status, keeps_answers=keeps_answers)
            self._tracked.add({"envs.answers": vector.answers})
            self._vector = vector
            self._status.beat()
        return self._vector

    def end_setup(self) -> None:
        """Tracks the action spaces' generators. That comes last, since a script may seed them again."""
        if self._vector is not None:
            self._vector.answers.stop()
            self._tracked.add({"envs.action_spaces": self._vector.action_streams()})

    def begin(self) -> None:
        self._saved_pool = None

    def fingerprints(self) -> dict[str, int]:
        if not self._collector:
            return {}
        return {"envs": self._collector.pool.fingerprint()}

    def save(self) -> State:
        if not self._collector:
            return {}
        pool = self._collector.pool
        return {"envs": pool.save(), "statistics": pool.statistics()}

    def with_env_state(self, policy: Policy) -> Policy:
        """Returns the policy with the normalizers' statistics and the state that outlives an episode."""
        if not self._collector:
            return replace(policy, holds_env_state=True)
        pool = self._collector.pool
        return replace(
            policy, statistics=pool.statistics(), env_state=pool.lasting_state(), holds_env_state=True
        )

    def close(self) -> None:
        if self._collector:
            self._collector.pool.close()


class ReplayPart(Part):
    def __init__(self, config: Config, link: Link, folder: RunFolder, status: Status, envs: EnvsPart) -> None:
        self.probe: Probe | None = None
        self._config = config
        self._link = link
        self._folder = folder
        self._status = status
        self._envs = envs
        self._store: Store | None = None
        self._findings = Findings([], 0)  # of the check before a restore
        self._saved_sampler: State | None = None
        self._replay: Replay | None = None

    def check(self, state: State, forgiving: bool) -> None:
        self._store = None
        if "replay" not in state:
            return
        beat = partial(self._link.heartbeat.beat, Phase.SAVING)
        store, findings = opening.reopen(
            self._folder.replay, state["replay"], beat, thorough=self._link.task.check_replay
        )
        if findings.lost and not forgiving:
            raise Corrupt(", and ".join(findings.texts[:2]))
        self._store = store
        self._findings = findings

    def rewind(self, state: State) -> None:
        if self._store:
            self._store.cut()

    def start(self, state: State) -> None:
        if self._store:
            self._saved_sampler = state["sampler"]
            self._envs.restored_store = self._store
            self._watch(self._store)
            self._report_repairs(self._findings)

    def open(
        self, columns: Mapping[str, Column], capacity: int | None, priorities: tuple[float, float] | None
    ) -> Replay:
        """Returns the replay, for `run.replay`. At a run's first start, it makes the store."""
        self._status.require_setup("replay")
        if self._replay is not None:
            raise Refused("run.replay() was already called. Keep what it returned.")
        config = self._config
        collector = self._envs.collector()
        fields = {name: column.field(name) for name, column in columns.items()}
        if columns or capacity:
            _refuse_given_steps(config, "stores columns of its own" if columns else "sets its own capacity")
        if not self._store:
            layout = collector.pool.spec.layout(config, capacity or config.capacity, fields)
            self._store = Store(self._folder.replay, layout)
            self._watch(self._store)
            self._store.cut()
            if config.replay.start_from and not (self.probe or self._link.task.only_begins):
                self._load(self._store, collector.pool)
            collector.store_into(self._store)
        self._replay = Replay(self._store, collector.pool, config, priorities, self._saved_sampler)
        if config.agent.uses_env_spaces:
            self._replay.convert = self._envs.vector().convert
        collector.replay = self._replay
        if self.probe:
            self.probe.found["fixed_capacity"] = capacity
            self.probe.found["columns"] = self._store.layout.model_dump()["columns"]
            self.probe.found["heap_bytes_each"] = self._replay.heap_bytes_each
        return self._replay

    def begin(self) -> None:
        self._saved_sampler = None

    def save(self) -> State:
        if self._replay is None:
            return {}
        return self._replay.save()

    def release(self, checkpoints: Checkpoints) -> None:
        """Deletes the segments from before the oldest checkpoint that can be read."""
        if not self._store:
            return
        for step in checkpoints.steps():
            try:
                opening.release(self._folder.replay, self._store, checkpoints.spans(step))
            except Corrupt as problem:
                checkpoints.set_aside(step, problem)
            else:
                return

    def _load(self, store: Store, pool: EnvPool) -> None:
        """Adds replay.start_from. A restart before the first checkpoint begins with an empty store again."""
        from harness.data import loading

        def beat() -> None:
            self._link.heartbeat.beat(Phase.SAVING)
            self._link.check_stop()

        interface = Interface.model_validate(pool.description["interface"])
        loading.load(store, self._config, pool.spec, interface, self._folder.spare, beat)
        self._status.beat()

    def _watch(self, store: Store) -> None:
        store.on_repaired = self._report_repairs
        store.beat = partial(self._link.heartbeat.beat, Phase.WORKING)

    def _report_repairs(self, findings: Findings) -> None:
        step = self._status.step
        if findings.texts:
            files = findings.texts[:MAX_NAMED_FILES]
            self._link.send(messages.Repaired(step=step, files=files, lost=findings.lost))
        if findings.lost:
            self._status.inexact(
                f"From step {step:,} it went on without {findings.lost:,} transitions that damage had taken."
            )


def _refuse_given_steps(config: Config, what: str) -> None:
    """Refuses steps that the agent has not chosen, for a replay that is a rollout or needs more of them."""
    if config.train.demonstrator or config.replay.start_from:
        key = "train.demonstrator" if config.train.demonstrator else "replay.start_from"
        raise Refused(
            f"{key} is for off-policy learning from a plain replay, and this run {what}, as for a rollout. "
            "Only the agent's own steps could fill that."
        )
