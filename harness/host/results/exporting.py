"""Writes a stored run's policy in a form that needs no harness."""

import io
import shutil
import tempfile
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from harness.envs.spec import Interface
from harness.envs.wrapping.conversions import ASK_FOR_WRAPPED, Wrappers
from harness.errors import HarnessError, Refused
from harness.host.results import evaluating
from harness.host.results.trained import Choice, Trained
from harness.host.supervise import one_off
from harness.host.supervise.policy import Caps
from harness.storage import c_exports
from harness.storage.folder import RunFolder
from harness.util import durable
from harness.util.units import GIB
from harness.worker.protocol.tasks import ExportTask

Format = Literal["onnx", "c", "rlmodule"]

EXPORTER_BYTES = GIB  # for torch's tracer, on top of what the trainer was measured to need
RLLIB_MODULES = "learner_group/learner/rl_module"
RL_MODULE_MARK = "class_and_ctor_args.pkl"


@dataclass(frozen=True)
class Export:
    path: Path
    step: int
    inputs: list[str]
    wrappers: list[str] = field(default_factory=list)  # those whose work the policy does itself
    played_steps: int = 0  # of the raw env, in which it was checked; 0 if it was shown random observations

    def __str__(self) -> str:
        return f"The policy of step {self.step:,} is in {self.path}. It takes: {', '.join(self.inputs)}."


class _EnvOutOfReach(Refused):
    def __init__(self, failed: one_off.OneOffFailed) -> None:
        self.problem = failed.summary
        summary = (
            "A policy for the raw env is first checked there, and the env cannot be played here: "
            f"{failed.summary.rstrip('.')}. Go to a machine that can run it. {ASK_FOR_WRAPPED} That needs no "
            "env."
        )
        super().__init__(failed.failure.with_evidence(summary, failed.log))


def destination(folder: RunFolder, given: Path | None, kind: Format, choice: Choice) -> Path:
    """Returns the path to write to. An earlier export there may be replaced, and nothing else may."""
    if kind == "onnx":
        path = given or folder.exports / f"{choice}.onnx"
        is_export = path.is_file() and path.suffix == ".onnx"
    elif kind == "c":
        path = given or folder.exports / f"{choice}.c"
        is_export = c_exports.is_export(path)
    else:
        path = given or folder.exports / f"{choice}-rllib"
        is_export = (path / RL_MODULE_MARK).is_file()
    if path.exists() and not is_export:
        raise Refused(f"{path} exists, and is no earlier export. Name a new path with --output.")
    return path


def export(trained: Trained, kind: Format, path: Path, *, wrapped: bool) -> Export:
    """Writes the policy once it has played as the run's own does. One for the wrapped env needs no env."""
    known = _known_wrappers(trained)
    needs_no_wrappers = wrapped or bool(known and known.change_nothing)
    if known and not wrapped:
        known.require_no_obstacle()
    answer = None
    skips_server = needs_no_wrappers and trained.config.env.server  # which takes minutes to start
    if not wrapped and not skips_server:
        try:
            answer = _ask_worker(trained, kind, path, None)
        except _EnvOutOfReach as failure:
            if not needs_no_wrappers:
                raise
            trained.say(f"The env cannot be played here: {failure.problem}")
    if not answer:
        trained.say("Checking the export on random observations.")
        answer = _ask_worker(trained, kind, path, _with_wrappers(trained, Wrappers())) | {"steps": 0}
    wrappers = Wrappers.model_validate(answer["interface"]["wrappers"])
    if wrappers.part_of_env:
        trained.say(f"The policy plays the env under {wrappers.part_of_env}, as the run's config has it.")
    return Export(path, trained.policy.step, answer["inputs"], wrappers.carried, answer["steps"])


def interface_for_loading(trained: Trained, *, wrapped: bool) -> Interface:
    """Says how `load_policy` is to meet the env. It plays the env only if the run's record does not tell."""
    known = Wrappers() if wrapped else _known_wrappers(trained)
    if known and not known.unknown:
        return _with_wrappers(trained, known)
    return Interface.model_validate(_ask_worker(trained, "", None, None)["interface"])


def _known_wrappers(trained: Trained) -> Wrappers | None:
    """Returns the env's wrappers, or None if only making the env can tell."""
    noted = _stored_interface(trained).wrappers
    if noted is None and trained.config.env.is_preset:  # An older run did not note that a preset has none.
        return Wrappers()
    return noted


def _stored_interface(trained: Trained) -> Interface:
    interface = trained.plan.footprint.interface
    assert interface
    return interface


def _with_wrappers(trained: Trained, wrappers: Wrappers) -> Interface:
    return _stored_interface(trained).model_copy(update={"wrappers": wrappers})


def _ask_worker(
    trained: Trained, kind: str, path: Path | None, interface: Interface | None
) -> dict[str, Any]:
    """Runs the export worker, with the env unless it is given an interface, and keeps what it wrote."""
    plan = trained.plan
    # It makes only the evaluation's env, so that needs no process of its own.
    config = trained.config.for_playing().but(env={"isolate": False})
    caps = Caps(plan.trainer_floor_bytes + _exporter_bytes(trained, kind), 0, 0)
    if interface:
        config = config.but(budget={"gpus": 0}, env={"server": None})
    elif config.env.sidecar:
        caps = replace(evaluating.caps(trained), trainer_bytes=caps.trainer_bytes)
    task = ExportTask(spec=trained.spec, format=kind, interface=interface.model_dump() if interface else None)
    with one_off.scratch_folder("export", trained.worker_inputs()) as scratch:
        try:
            answer = one_off.run(trained.runtime(), config, scratch, task, caps)
        except one_off.OneOffFailed as failed:
            raise _explained(failed) from failed
        if path:
            move(scratch.exports, path)
    return answer.fields


def _exporter_bytes(trained: Trained, kind: str) -> int:
    """Returns the memory that writing and checking an export may take, beside the trainer's own."""
    if kind != "c":
        return EXPORTER_BYTES
    weights = sum(each.size for each in trained.policy.weights.values())
    return EXPORTER_BYTES + min(weights, c_exports.MOST_WEIGHTS) * c_exports.COMPILER_BYTES_PER_WEIGHT


def _explained(failed: one_off.OneOffFailed) -> HarnessError:
    if failed.error == "Refused":
        return Refused(failed.summary)
    is_envs = failed.error in ("CannotMakeEnv", "EnvFault") or failed.failure.role != "trainer"
    if is_envs or failed.failure.in_env:
        return _EnvOutOfReach(failed)
    return HarnessError(str(failed))


def export_rllib(trained: Trained, path: Path, *, wrapped: bool) -> Export:
    """Writes RLlib's own module, as its checkpoint holds it. Nothing is unpickled here."""
    if not wrapped:
        _require_nothing_before_rllib_module(trained)
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(io.BytesIO(trained.rllib_archive())) as archive,
    ):
        archive.extractall(scratch, [name for name in archive.namelist() if name.startswith(RLLIB_MODULES)])
        modules = Path(scratch, RLLIB_MODULES)
        single = modules / "default_policy"
        move(single if single.is_dir() else modules, path)
    return Export(path, trained.policy.step, ["obs"])


def _require_nothing_before_rllib_module(trained: Trained) -> None:
    with one_off.scratch_folder("export", trained.worker_inputs()) as scratch:
        caps = evaluating.caps(trained)
        try:
            answer = one_off.run(trained.runtime(), trained.config, scratch, ExportTask(), caps)
        except one_off.OneOffFailed as failed:
            raise _explained(failed) from failed
    between = answer.fields["between"]
    if between:
        raise Refused(
            f"RLlib's module cannot play the raw env, since it does not hold {', '.join(between)}. To get "
            "the module as it is, and do that work yourself, add --wrapped, or in Python wrapped=True."
        )


def move(made: Path, path: Path) -> None:
    """Moves a file or a folder so that it arrives whole, also from another disk."""
    _require_nothing_added(made, path)
    with durable.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="") as side:
            draft = Path(side, "n")  # The names are short, for Windows' limit on a path.
            shutil.move(made, draft)
            if path.is_dir():
                path.rename(Path(side, "o"))
            draft.replace(path)


def _require_nothing_added(made: Path, path: Path) -> None:
    """Refuses to replace a folder that has more than the new export, since that may be the user's."""
    if not path.is_dir():
        return
    for entry in path.rglob("*"):
        name = entry.relative_to(path)
        if not (made / name).exists():
            raise Refused(
                f"{path} has {name}, which this export would delete. Name a new path with --output."
            )
