"""Playing, exporting and loading what a run has learned."""

from typing import TYPE_CHECKING

from harness.api.arguments import PathLike
from harness.config.agents import StockConfig
from harness.config.mappings import Overrides, typed
from harness.errors import Refused
from harness.host.results import evaluating, evaluating_many, exporting
from harness.host.results.trained import Choice, Trained
from harness.host.runs import status
from harness.host.runtimes import torch_choice
from harness.host.supervise.progress import SILENT, Watcher
from harness.storage import record
from harness.storage.folder import RunFolder
from harness.util.paths import absolute

if TYPE_CHECKING:
    import numpy as np

    from harness.rl.policy import Actor

ON_CPU = "budget.gpus=0"  # An override may ask for a GPU again, for an env that needs one.


def evaluate(
    path: PathLike,
    overrides: Overrides = (),
    *,
    episodes: int = 10,
    best: bool = False,
    step: int | None = None,
    video: bool = False,
    output: PathLike | None = None,
    watcher: Watcher = SILENT,
) -> evaluating.Evaluation:
    """Plays the latest policy greedily, or the best, or that of a step. The run keeps the result.

    Videos go to `output`, or else into the run's folder.
    """
    folder, changes = RunFolder.open(path), [f"eval.episodes={episodes}", *typed(overrides)]
    videos = absolute(output) if output else folder.videos if video else None
    trained = Trained.open(
        folder, changes, watcher.say, Choice(best, step), takes_stock=not videos, may_vary=True
    )
    return evaluating.evaluate(trained, videos)


def evaluate_all(
    path: PathLike,
    overrides: Overrides = (),
    *,
    episodes: int = 10,
    best: bool = False,
    step: int | None = None,
    video: bool = False,
    watcher: Watcher = SILENT,
) -> evaluating_many.Evaluations:
    """As `evaluate`, for each run of a sweep or a root, within `sweep.memory` and `sweep.cpus`."""
    changes = [f"eval.episodes={episodes}", *typed(overrides)]
    return evaluating_many.evaluate(
        status.named([path]), changes, Choice(best, step), watcher.say, video=video
    )


def export(
    path: PathLike,
    overrides: Overrides = (),
    *,
    format: exporting.Format = "onnx",
    best: bool = False,
    step: int | None = None,
    output: PathLike | None = None,
    wrapped: bool = False,
    watcher: Watcher = SILENT,
) -> exporting.Export:
    """Writes a policy for the raw env, or with `wrapped` for the env under its wrappers.

    It holds its preprocessing, needs no harness, and is written only if it plays as the run's own does.
    """
    if format not in ("onnx", "rlmodule"):
        raise Refused(f"There is no format {format!r}. Choose onnx or rlmodule.")
    folder, given = RunFolder.open(path), absolute(output) if output else None
    target = exporting.destination(folder, given, format, choice := Choice(best, step))
    changes = [ON_CPU, *typed(overrides)]
    trained = Trained.open(folder, changes, watcher.say, choice, takes_stock=format == "rlmodule")
    if isinstance(trained.config.agent, StockConfig):
        return exporting.export_stock(trained, target, wrapped=wrapped)
    return exporting.export(trained, format, target, wrapped=wrapped)


def load_policy(
    path: PathLike, *, best: bool = False, step: int | None = None, wrapped: bool = False
) -> "Actor":
    """Gives a policy for the raw env, or with `wrapped` for the env under its wrappers.

    It imports torch into this process, and the run's own code if that has an agent, a module or a learner.
    """
    torch_choice.require_here(None, SILENT.say)
    from harness.rl.policy import Actor, own_code

    trained = Trained.open(RunFolder.open(path), [ON_CPU], SILENT.say, Choice(best, step))
    spec = trained.plan.footprint.spec
    assert spec
    interface = exporting.interface_for_loading(trained, wrapped=wrapped)
    trained.job_inputs()  # Checks the archive.
    with own_code(trained.config, trained.folder):
        return Actor(trained.config, spec, interface, trained.policy)


def load_weights(path: PathLike, *, step: int | None = None) -> "dict[str, np.ndarray]":
    """The arrays that `weights_sha256` covers, by name, from the latest checkpoint or from that step."""
    return Choice(step=step).policy(folder := RunFolder.open(path), record.read(folder)).weights
