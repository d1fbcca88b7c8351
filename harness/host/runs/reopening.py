"""The checks of `lifecycle.reopen`: what a stored run is asked to change, and whether it has more to do."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.config import compose
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runs import code_updates, rerunning
from harness.host.runs.verify import verify
from harness.storage import locks, record
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from harness.storage.record import Record

Say = Callable[[str], None]


@dataclass(frozen=True)
class Change:
    """What a run is asked to go on with."""

    config: Config  # with every override but env.code
    code_path: Path | None  # the folder that an override of env.code names
    new_code: bytes | None  # that folder's archive, unless the run already has just that


def read_change(
    folder: RunFolder, run: Record, overrides: Sequence[str], asked: Config | None, say: Say
) -> Change:
    """Applies the overrides, and a command that is `asked` again, to the stored config, and checks them."""
    config = record.read_config(folder, run)
    code_updates.settle(folder, run)
    others, code = compose.without_code(overrides)
    if asked:
        config = rerunning.with_changes(config, run, asked, folder)
        run.provenance.asked = asked.plain()
        mention_other_code(folder, run, config, say, is_a_command=True)
    if others:
        config = compose.amend(config, others)
    code_updates.require_code_for_include(run, config, code)
    new_code = None
    if code is not None:
        new_code = code_updates.other_code(folder, run, config, code, say)
    if code and new_code:
        code_updates.require_related(folder, new_code, code)
    code_path = Path(code).expanduser().resolve() if code else None
    return Change(config, code_path, new_code)


def trained_steps(folder: RunFolder, run: Record) -> int:
    """Returns the step of the latest checkpoint, which a kill may have kept out of the record."""
    return max([run.checkpoint_step, *Checkpoints(folder).steps()])


def require_not_behind(run: Record, config: Config, step: int) -> None:
    # A run with several envs may have ended a little past its train.steps.
    if config.train.steps < min(step, run.config["train"]["steps"]):
        raise Refused(f"train.steps={config.train.steps} is behind the run, which is at step {step:,}.")


def is_done(run: Record, config: Config, step: int) -> bool:
    """Says whether the run has ended, and has nothing more to train under this config."""
    if run.state != "done":
        return False
    return bool(run.end_reason) or config.train.steps <= step


def wait_for_last_trainer(folder: RunFolder, say: Say) -> None:
    """Waits while the trainer of a supervisor that died writes its last checkpoint."""
    try:
        with locks.write(folder):
            pass
    except Refused as busy:
        say(str(busy))


def repair(folder: RunFolder, say: Say) -> bool:
    """Repairs what it can without giving anything up, and says whether the run is intact."""
    verdict = verify(folder, repair=True, may_give_up=False)
    for problem in verdict.repaired:
        say(f"Repaired: {problem}")
    return verdict.ok


def mention_other_code(
    folder: RunFolder, run: Record, config: Config, say: Say, *, is_a_command: bool = False
) -> None:
    """Tells the user if the folder of env.code has changed since the run archived it."""
    remedy = "add"
    if is_a_command:
        remedy = f"use: python -m harness resume {shlex.quote(str(folder.path))}"
    with suppress(Refused):
        if config.env.code and code_updates.other_code(folder, run, config, config.env.code):
            override = shlex.quote(f"env.code={config.env.code}")
            say(
                f"The code in {config.env.code} has changed, and the run goes on with its own, "
                f"older copy. To take the new code, {remedy} {override}."
            )
