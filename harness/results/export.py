"""A run's policy as a file that runs without the harness."""

import io
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness import durable
from harness.errors import Refused
from harness.results.trained import Say, Trained
from harness.runs import policies
from harness.runs.checkpoints import ARCHIVE
from harness.runs.folder import RunFolder
from harness.supervise import errand
from harness.supervise.caps import Caps
from harness.supervise.crew import Task
from harness.units import GIB

Format = Literal["onnx", "rlmodule"]

EXPORTER_BYTES = GIB  # for torch's tracer, on top of what the trainer was measured to need
STOCK_MODULES = "learner_group/learner/rl_module"
RL_MODULE_MARK = "class_and_ctor_args.pkl"


@dataclass(frozen=True)
class Export:
    path: Path
    step: int
    inputs: list[str]


def destination(folder: RunFolder, given: Path | None, kind: Format, *, best: bool) -> Path:
    """An earlier export there is replaced, and nothing else is."""
    path = (
        given or folder.exports / f"{'best' if best else 'latest'}{'.onnx' if kind == 'onnx' else '-rllib'}"
    )
    is_export = (
        path.is_file() and path.suffix == ".onnx" if kind == "onnx" else (path / RL_MODULE_MARK).is_file()
    )
    if path.exists() and not is_export:
        raise Refused(f"{path} exists, and is no earlier export. Name a new path with --output.")
    return path


def export(trained: Trained, kind: Format, path: Path, say: Say) -> Export:
    plan, config = trained.plan, trained.config.but(budget={"gpus": 0}, env={"server": None})
    arguments = {"spec": trained.record.plan["footprint"]["spec"], "format": kind}
    arguments["interface"] = trained.interface(say).model_dump()
    with errand.scratch_folder("export", trained.job_inputs()) as scratch:
        task = Task("harness.train.export", config, scratch, arguments, role="probe")
        answer = errand.run(
            trained.todays_runtime(say), task, Caps(plan.trainer_floor_bytes + EXPORTER_BYTES, 0, 0)
        )
        _move(scratch.exports, path)
    return Export(path, trained.policy.step, answer.message["inputs"])


def export_stock(folder: RunFolder, path: Path) -> Export:
    """RLlib's own module, as its checkpoint holds it. Nothing is unpickled here."""
    state = policies.latest_state(folder)
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(io.BytesIO(state["files"][ARCHIVE])) as archive,
    ):
        archive.extractall(scratch, [name for name in archive.namelist() if name.startswith(STOCK_MODULES)])
        modules = Path(scratch, STOCK_MODULES)
        _move(single if (single := modules / "default_policy").is_dir() else modules, path)
    return Export(path, state["step"], ["obs"])


def _move(made: Path, path: Path) -> None:
    """It arrives whole, also from another disk."""
    with durable.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="") as side:
            shutil.move(made, draft := Path(side, "n"))
            if path.is_dir():
                path.rename(Path(side, "o"))
            draft.replace(path)
