"""Writes a stored run's replay as a Minari dataset."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.config.agents import RllibConfig
from harness.data import seals
from harness.data.sources import Source
from harness.errors import Refused
from harness.host.plan import footprint, given_data, planner
from harness.host.plan.footprint import Footprint
from harness.host.results import exporting
from harness.host.runs import code_updates
from harness.host.supervise import one_off
from harness.storage import inputs, policies, record
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from harness.storage.record import Record
from harness.worker.protocol.tasks import DatasetTask

DEFAULT_NAME = "replay-v0"


@dataclass(frozen=True)
class Dataset:
    path: Path
    step: int  # of the checkpoint whose replay it is
    steps: int
    episodes: int
    headless_episodes: int  # which do not begin at a reset
    changed_by: list[str]  # what stood between the env's own values and these
    has_given_data: bool

    def __str__(self) -> str:
        words = f"The replay of step {self.step:,} is in {self.path}. "
        words += f"It has {self.steps:,} steps in {self.episodes:,} episodes."
        if self.headless_episodes and self.has_given_data:
            words += (
                f" No reset begins {self.headless_episodes:,} of them. Each is the rest of a given episode "
                "that envs shared, which loses no step, or its first steps were overwritten or not given."
            )
        elif self.headless_episodes:
            words += f" The replay no longer had the first steps of {self.headless_episodes:,} of them."
        if self.changed_by:
            words += (
                f" Its values are as they were under {', '.join(self.changed_by)}, and not the env's own."
            )
        return words


def export(
    folder: RunFolder,
    overrides: Sequence[str],
    step: int | None,
    given: Path | None,
    say: Callable[[str], None],
    *,
    wrapped: bool,
) -> Dataset:
    """Writes the replay of the checkpoint at `step`, or of the newest. It makes no env."""
    path = given or folder.exports / DEFAULT_NAME
    run = record.read(folder)
    _require_replaceable(path, run)
    config = code_updates.amend_but_code(folder, run, overrides).here()
    if isinstance(config.agent, RllibConfig) or not run.counts_steps:
        raise Refused(f"{config.agent.own_loop}, and keeps no replay of the harness's.")
    if step is not None:
        kept = [each.step for each in Checkpoints(folder).all()]
        step = policies.nearest(folder, step, kept, run.total_envs, "checkpoint, with its replay,")
    state = policies.checkpoint_state(folder, step)
    if "replay" not in state:
        raise Refused("The script does not call run.replay(), so the run keeps no replay.")

    runtime = planner.runtime_of(config, run, run.provenance.latest, say)
    found = Footprint.model_validate(run.plan["footprint"])
    has_older_probe = found.has_own_rewards is None and not config.agent.own_loop
    if not found.interface or has_older_probe:
        try:
            found = footprint.measure(config, runtime, inputs.read(folder, run.provenance.inputs_sha256), say)
        except Refused:
            if not found.interface:
                raise
            say("The env cannot be made here, so the dataset's observation space has no bounds.")
    task = DatasetTask(
        footprint=found.model_dump(include={"spec", "interface", "has_own_rewards"}),
        dataset_id=_dataset_id(path),
        step=state["step"],
        is_wrapped=wrapped,
    )
    with one_off.scratch_folder("export", {}) as scratch:
        answer = given_data.ask(config, runtime, scratch, task, Source("run", folder.path, folder))
        _require_replaceable(path, run)  # The worker may have taken long.
        exporting.move(scratch.exports, path)
    return Dataset(path, state["step"], has_given_data=bool(config.replay.start_from), **answer.fields)


def _dataset_id(path: Path) -> str:
    """Returns an id in Minari's form, NAME-vN, which is the folder's name if that has the form."""
    name = re.sub(r"[^-\w]", "_", path.name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _require_replaceable(path: Path, run: Record) -> None:
    """Refuses a path at which an export would delete anything but an unchanged earlier one."""
    if not path.exists():
        return
    if not seals.is_unbroken(path):
        raise Refused(
            f"{path} exists, and is no earlier export, or has been changed since. Name a new path with "
            "--output."
        )
    given = run.config["replay"]["start_from"]
    if given and Path(given).is_relative_to(path.resolve()):
        raise Refused(f"{path} is the data that this run started from. Name a new path with --output.")
