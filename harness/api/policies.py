"""Playing, exporting and loading what a run has learned."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.api.arguments import PathLike
from harness.errors import Refused
from harness.results import evaluation
from harness.results import export as exporting
from harness.results.trained import Trained
from harness.runs import record
from harness.runs.folder import RunFolder
from harness.supervise.progress import SILENT, Watcher

if TYPE_CHECKING:
    from harness.train.acting import Actor


def evaluate(
    path: PathLike,
    overrides: Sequence[str] = (),
    *,
    episodes: int = 10,
    best: bool = False,
    video: bool = False,
    output: PathLike | None = None,
    watcher: Watcher = SILENT,
) -> evaluation.Evaluation:
    """Plays the latest or best policy greedily. Videos go to `output`, or else into the run's folder."""
    folder = RunFolder.open(path)
    trained = Trained.open(folder, [f"eval.episodes={episodes}", *overrides], watcher.say, best=best)
    videos = Path(output).expanduser().resolve() if output else folder.videos
    return evaluation.evaluate(trained, watcher.say, videos if video or output else None)


def export(
    path: PathLike,
    overrides: Sequence[str] = (),
    *,
    format: exporting.Format = "onnx",
    best: bool = False,
    output: PathLike | None = None,
    watcher: Watcher = SILENT,
) -> exporting.Export:
    """Writes the latest or best policy, with its preprocessing, in a form that needs no harness."""
    if format not in ("onnx", "rlmodule"):
        raise Refused(f"There is no format {format!r}. Choose onnx or rlmodule.")
    folder, given = RunFolder.open(path), Path(output).expanduser().resolve() if output else None
    target = exporting.destination(folder, given, format, best=best)
    if record.read(folder).config["agent"]["name"] == "rllib" and format == "rlmodule" and not best:
        return exporting.export_stock(folder, target)
    return exporting.export(
        Trained.open(folder, overrides, watcher.say, best=best), format, target, watcher.say
    )


def load_policy(path: PathLike, *, best: bool = False) -> "Actor":
    """Imports torch and RLlib into this process, and the run's own code if it has its own module."""
    from harness.train.acting import Actor

    trained = Trained.open(RunFolder.open(path), [], SILENT.say, best=best)
    config, spec = trained.config, trained.plan.footprint.spec
    assert spec
    if config.env.code and any(getattr(config.agent, own) for own in ("module", "learner")):
        trained.job_inputs()  # Checks the archive.
        sys.path.insert(0, str(trained.folder.code))
    return Actor(config, spec, trained.interface(SILENT.say), trained.policy)
