"""A trainer's parts, and the saving and restoring of all that decides their future."""

import statistics
from functools import partial

from harness.agents import base
from harness.config.schema import Config
from harness.envs.banks import Bank
from harness.envs.spec import Spec
from harness.errors import Corrupt
from harness.replay.segments import Damaged
from harness.replay.store import Store
from harness.runs import policies
from harness.runs.checkpoints import Checkpoints, summarize
from harness.runs.folder import RunFolder
from harness.runs.policies import Policy
from harness.train.collector import Collector
from harness.train.evaluation import Evaluator
from harness.train.recorder import Recorder
from harness.train.results import Results
from harness.trees import State
from harness.worker.link import Link
from harness.worker.pulse import Phase


class Trainer:
    def __init__(self, config: Config, spec: Spec, folder: RunFolder, banks: list[Bank], link: Link) -> None:
        self.agent = base.make(config, spec)
        self.store = Store(folder.replay, spec.layout(config, config.capacity))
        info_columns = [f"info/{key}" for key in config.env.info_keys]
        self.results = Results(folder, [*self.agent.METRICS, "eval_return", *info_columns])
        self._recorder = Recorder(config, spec, folder, link.pulse) if config.record.is_on else None
        self.collector = Collector(config, spec, banks, self.store, link, self.results, self._recorder)
        self.evaluator = Evaluator(
            config, spec, self.agent, banks[0], link, partial(self.collector.recover, 0)
        )
        self.saved_bytes = 0
        self._config, self._folder, self._link = config, folder, link
        self._checkpoints = Checkpoints(folder, link.send)
        self._saved_step = 0

    def save(self, reason: str) -> None:
        if (step := self.collector.step) == self._saved_step:
            return
        self._link.pulse.beat(Phase.SAVING)
        state = {"step": step, "agent": self.agent.save(), "collector": self.collector.save()}
        state |= {"replay": self.store.save(), **self.results.save()}
        self.saved_bytes, self._saved_step = self._checkpoints.write(step, state), step
        self._link.send("checkpoint", **summarize(state), reason=reason, bytes=self.saved_bytes)
        self._drop_old()
        self._link.pulse.beat(Phase.WORKING)

    def restore(self, *, expected: bool) -> None:
        self._link.pulse.beat(Phase.SAVING)
        if state := self._checkpoints.restore(self._load_files, expected=expected):
            self.agent.load(state["agent"])
            self.collector.load(state["collector"])
            self._saved_step = state["step"]
        else:
            self.results.begin()
            if self._config.train.init_from:
                path = self._folder.start_weights
                self.agent.start_from(Policy.unpack(path.read_bytes(), path).weights)
        self.store.cut()
        if self._recorder:
            self._recorder.start(self.collector.step)
        self._link.send("restored", **summarize(state), inexact_reasons=self.collector.inexact_reasons)
        self._link.pulse.beat(Phase.WORKING)

    def evaluate(self) -> None:
        step = self.collector.step
        if played := self.evaluator.run(step):
            mean_return = statistics.fmean(total for total, _ in played)
            self.results.add_metrics({"eval_return": mean_return})
            is_best = policies.offer_as_best(self._folder, Policy(self.agent.weights(), step, mean_return))
            self._link.send(
                "evaluation", step=step, mean_return=mean_return, episodes=len(played), best=is_best
            )

    def spoil(self, damage: Damaged) -> None:
        """Sets aside every checkpoint that needs the damaged replay data."""
        for step in reversed(self._checkpoints.steps()):
            try:
                if damage.touches(self._checkpoints.spans(step)):
                    self._checkpoints.reject(step, damage)
            except Corrupt as problem:
                self._checkpoints.reject(step, problem)

    def _load_files(self, state: State) -> None:
        self.store.load(state["replay"])
        self.results.load(state)

    def _drop_old(self) -> None:
        self._checkpoints.keep_only(self._config.checkpoint.keep)
        for step in self._checkpoints.steps():
            try:
                self.store.release(self._checkpoints.spans(step))
            except Corrupt as problem:
                self._checkpoints.reject(step, problem)
            else:
                return
