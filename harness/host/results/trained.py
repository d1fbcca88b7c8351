"""A stored run's policy, with what it takes to use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.config import compose, frozen, schema
from harness.config.agents import RllibConfig
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import arithmetic, env_files, footprint, planner
from harness.host.plan.arithmetic import Plan
from harness.host.results import env_states
from harness.host.runs import code_updates
from harness.host.runtimes.base import Runtime
from harness.storage import data_checksums, inputs, policies, record
from harness.storage.checkpoints import ARCHIVE
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy
from harness.storage.record import Record

# What `eval` may change of the env.
VARIED = ("env.kwargs", "env.reset_options")
# What eval.max_steps was by default, in a run from before env.score.
OLD_MAX_STEPS = 2000

Say = Callable[[str], None]


@dataclass(frozen=True)
class Choice:
    """Which of a run's policies: by default, the latest."""

    best: bool = False
    step: int | None = None

    def __post_init__(self) -> None:
        if self.best and self.step is not None:
            raise Refused("--best and --step each name a policy. Give one of them.")

    def __str__(self) -> str:
        if self.best:
            return "best"
        return "latest" if self.step is None else str(self.step)

    def policy(self, folder: RunFolder, run: Record) -> Policy:
        found = policies.best(folder) if self.best else policies.at(folder, self.step, run.total_envs)
        if not found:
            raise Refused(f"{folder.path} has no best policy: it was never evaluated. Leave out --best.")
        return found


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    record: Record
    config: Config
    choice: Choice
    policy: Policy
    say: Say

    @staticmethod
    def open(
        folder: RunFolder,
        overrides: Sequence[str],
        say: Say,
        choice: Choice,
        *,
        takes_rllib: bool = False,
        may_vary: bool = False,
    ) -> "Trained":
        """Reads a run and the chosen policy, with these overrides of its config.

        `takes_rllib` is for a use that RLlib's own checkpoint can serve. With `may_vary`, the overrides may
        change the env's arguments.
        """
        run = record.read(folder)
        config = _with_overrides(folder, run, overrides, may_vary=may_vary)
        checkpoint_serves = takes_rllib and isinstance(config.agent, RllibConfig) and not choice.best
        if config.agent.no_policy and not checkpoint_serves:
            raise Refused(config.agent.no_policy)
        policy = choice.policy(folder, run)
        if choice == Choice() and policy.step < run.checkpoint_step:
            say(f"The checkpoint at step {run.checkpoint_step:,} cannot be read. Taking an earlier one.")
        if not config.agent.no_policy:
            config, policy = _with_env_state(folder, config, policy, say)
        elif config.eval.env_state == "latest" and choice.step is not None:
            raise Refused("agent=rllib plays a checkpoint in its own state. Leave out eval.env_state=latest.")
        trained = Trained(folder, run, config, choice, policy, say)
        if not any(_begins_with(each, "eval.env_state=") for each in overrides):
            trained._require_changes_obeyed()
        return trained

    @cached_property
    def changes(self) -> dict[str, object]:
        """Returns the settings that make an evaluation's episodes other than the run's usual ones."""
        differences = frozen.differences(schema.validate(self.record.config), self.config)
        changes = {}
        for key, (_, now) in sorted(differences.items()):
            if key.startswith((*VARIED, "eval.seed")):
                changes[key] = now
        if self.config.eval.env_state != "trained":
            changes["eval.env_state"] = self.config.eval.env_state
        data_changes = self.record.data_changes()
        for words in data_checksums.describe(data_changes):
            self.say(f"{words} This score is kept apart from those on the data that the run trained on.")
        if data_changes:
            changes["data"] = "+".join(f"{now:.8}" for _, now in data_changes.values())
        return changes

    @cached_property
    def plan(self) -> Plan:
        """Returns the run's plan. One that had no supervisor, or did not note its spaces, is probed now."""
        stored = Plan.model_validate(self.record.plan)
        if stored.footprint.interface:
            return stored
        as_trained = self.config.model_copy(update={"env": schema.validate(self.record.config).env})
        found = footprint.measure(as_trained, self.runtime(), self._own_inputs(), self.say)
        return arithmetic.compute(self.config, found, stored.memory_bytes)

    @property
    def spec(self) -> dict[str, Any] | None:
        """Returns the env's spaces, in the form that a task carries."""
        return self.plan.footprint.model_dump()["spec"]

    def runtime(self) -> Runtime:
        """Returns the runtime that the run would go on in."""
        return planner.runtime_of(self.config, self.record, self.record.provenance.latest, self.say)

    def worker_inputs(self) -> inputs.Inputs:
        """Returns the run's code, with the policy in place of any weights that the run started from."""
        return self._own_inputs() | {self.folder.start_weights.name: self.policy.pack()}

    def rllib_archive(self) -> bytes:
        return policies.checkpoint_state(self.folder, self.policy.step)["files"][ARCHIVE]

    def _own_inputs(self) -> inputs.Inputs:
        return inputs.read(self.folder, self.record.provenance.inputs_sha256)

    def _require_changes_obeyed(self) -> None:
        """Refuses an argument that the state from training would undo, once it is put into the env."""
        if self.config.eval.env_state == "initial":
            return
        remembered = env_states.names_in(self.policy.env_state)
        for key in self.changes:
            name = key.rpartition(".")[2]
            if key.startswith("env.kwargs") and name in remembered:
                raise Refused(
                    f"{key} would be undone: the env's state from training has a {name} too. To play from "
                    "the state that the env is made with, add eval.env_state=initial."
                )


def _with_overrides(folder: RunFolder, run: Record, overrides: Sequence[str], *, may_vary: bool) -> Config:
    varied = [each for each in overrides if may_vary and _begins_with(each, *VARIED)]
    others = [each for each in overrides if each not in varied]
    defaults = ["eval.best_episodes=auto"]  # It is for training, and must not limit --episodes.
    stored = schema.validate(run.config)
    if not stored.env.score and stored.eval.max_steps == OLD_MAX_STEPS:
        defaults.insert(0, "eval.max_steps=auto")
    config = code_updates.amend_but_code(folder, run, defaults + others)
    if varied:
        config = compose.changed(config, varied)
        config = _with_other_files(folder, run, stored, config)
    return config.here()


def _with_other_files(folder: RunFolder, run: Record, stored: Config, config: Config) -> Config:
    """Locates the files that an override names. The run's own stay where they were found at its start."""
    env = config.env
    other = [name for name in env.files if env.kwargs.get(name) != stored.env.kwargs.get(name)]
    if not other:
        return config
    given = inputs.read(folder, run.provenance.inputs_sha256)
    return env_files.located(config.but(env={"files": other}), given).but(env={"files": env.files})


def _begins_with(override: str, *starts: str) -> bool:
    return override.lstrip("+ ").startswith(starts)


def _with_env_state(folder: RunFolder, config: Config, policy: Policy, say: Say) -> tuple[Config, Policy]:
    """Gives the policy the env's state that the config asks for. The config then names which it got."""
    if config.eval.env_state != "latest" and env_states.is_known(folder, policy):
        return config, env_states.with_own_state(folder, policy)
    policy = env_states.with_latest_state(folder, policy)
    if config.eval.env_state == "trained" and env_states.has_state(policy):
        say(f"The env's state at step {policy.step:,} was not stored, so this plays in the run's latest.")
        config = config.but(eval={"env_state": "latest"})
    return config, policy
