"""Saves all that decides a run's future, and restores the newest checkpoint that is still good."""

from dataclasses import dataclass

from harness.agents.base import Agent
from harness.errors import Corrupt, NoGoodCheckpoint
from harness.replay.segments import Damaged
from harness.replay.store import Store
from harness.runs.checkpoints import Checkpoints, weights_sha256
from harness.train.collector import Collector
from harness.train.results import Results
from harness.trees import State
from harness.worker.link import Link
from harness.worker.pulse import Phase


@dataclass
class Persistence:
    checkpoints: Checkpoints
    agent: Agent
    collector: Collector
    store: Store
    results: Results
    link: Link
    keep: int
    saved_step: int = 0
    saved_bytes: int = 0

    def save(self, reason: str) -> None:
        if (step := self.collector.step) == self.saved_step:
            return
        self.link.pulse.beat(Phase.SAVING)
        state = {"step": step, "agent": self.agent.save(), "collector": self.collector.save()}
        state |= {"replay": self.store.save(), **self.results.save()}
        self.saved_bytes, self.saved_step = self.checkpoints.write(step, state), step
        self._report("checkpoint", state, reason=reason, bytes=self.saved_bytes)
        self._drop_old()
        self.link.pulse.beat(Phase.WORKING)

    def restore(self, *, expected: bool) -> None:
        """Starts from nothing only if no checkpoint was ever written."""
        self.link.pulse.beat(Phase.SAVING)
        if state := self._newest_good():
            self.agent.load(state["agent"])
            self.collector.load(state["collector"])
            self.saved_step = state["step"]
        elif expected or self.checkpoints.rejected():
            raise NoGoodCheckpoint("No good checkpoint is left.")
        else:
            self.results.begin()
        self.store.cut()
        self._report("restored", state, inexact_reasons=self.collector.inexact_reasons)
        self.link.pulse.beat(Phase.WORKING)

    def spoil(self, damage: Damaged) -> None:
        """Sets aside every checkpoint that needs the damaged replay data."""
        for step in reversed(self.checkpoints.steps()):
            try:
                if damage.touches(self.checkpoints.spans(step)):
                    self._reject(step, damage)
            except Corrupt as problem:
                self._reject(step, problem)

    def _newest_good(self) -> State | None:
        for step in reversed(self.checkpoints.steps()):
            try:
                state = self.checkpoints.read(step)
                self.store.load(state["replay"])
                self.results.load(state)
            except Corrupt as problem:
                self._reject(step, problem)
            else:
                return state
        return None

    def _drop_old(self) -> None:
        self.checkpoints.keep_only(self.keep)
        for step in self.checkpoints.steps():
            try:
                self.store.release(self.checkpoints.spans(step))
            except Corrupt as problem:
                self._reject(step, problem)
            else:
                return

    def _reject(self, step: int, problem: Corrupt) -> None:
        self.checkpoints.reject(step)
        self.link.send("corrupt", step=step, reason=str(problem))

    def _report(self, kind: str, state: State | None, **fields: object) -> None:
        digest = weights_sha256(state["agent"]["weights"]) if state else None
        recent = self.results.recent_return
        self.link.send(kind, step=self.collector.step, weights_sha256=digest, recent_return=recent, **fields)
