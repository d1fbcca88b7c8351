"""A run's policy with the config and code that it was trained with. The run is only read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.config import compose
from harness.config.schema import Config
from harness.envs.spec import Interface
from harness.errors import Refused
from harness.plan import footprint, planner
from harness.plan.arithmetic import Plan
from harness.runs import inputs, policies, record
from harness.runs.folder import RunFolder
from harness.runs.policies import Policy
from harness.runs.record import Record
from harness.supervise.runtimes import choose
from harness.supervise.runtimes.base import Runtime

Say = Callable[[str], None]


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    record: Record
    config: Config
    policy: Policy

    @staticmethod
    def open(folder: RunFolder, overrides: Sequence[str], say: Say, *, best: bool) -> "Trained":
        run = record.read(folder)
        config = compose.amend(record.read_config(folder, run), overrides)
        if config.agent.name == "rllib":
            raise Refused(
                "agent=rllib is evaluated by RLlib itself, with agent.config.evaluation_interval=N. "
                "`export RUN --format rlmodule` gives its latest policy."
            )
        if not (policy := policies.best(folder) if best else policies.latest(folder)):
            raise Refused(f"{folder.path} has no best policy: it was never evaluated. Leave out --best.")
        if not best and policy.step < run.checkpoint_step:
            say(f"The checkpoint at step {run.checkpoint_step:,} cannot be read. Taking an earlier one.")
        return Trained(folder, run, config, policy)

    @property
    def plan(self) -> Plan:
        return Plan.model_validate(self.record.plan)

    def own_runtime(self, say: Say) -> Runtime:
        return planner.runtime_of(self.config, self.record, self.record.provenance.latest, say)

    def todays_runtime(self, say: Say) -> Runtime:
        """For what the run's own image may be too old to know."""
        return choose.choose(self.config, say)

    def job_inputs(self) -> inputs.Inputs:
        """The run's code, with the policy in place of any weights that the run started from."""
        return self._own_inputs() | {self.folder.start_weights.name: self.policy.pack()}

    def interface(self, say: Say) -> Interface:
        found = self.plan.footprint.interface
        found = (
            found
            or footprint.measure(self.config, self.todays_runtime(say), self._own_inputs(), say).interface
        )
        assert found
        return found

    def _own_inputs(self) -> inputs.Inputs:
        return inputs.read(self.folder, self.record.provenance.inputs_sha256)
