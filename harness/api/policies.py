"""Playing, exporting and loading what a run has learned."""

from typing import TYPE_CHECKING, Literal

from harness.api.arguments import PathLike
from harness.config.agents import RllibConfig
from harness.config.mappings import Overrides, typed
from harness.errors import Refused
from harness.host.results import datasets, evaluating, evaluating_many, exporting
from harness.host.results.trained import Choice, Trained
from harness.host.runs import status
from harness.host.runtimes import torch_choice
from harness.host.supervise.progress import SILENT, Watcher
from harness.storage import record
from harness.storage.checkpoints import without_plain_state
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
    """Plays a run's policy greedily, and keeps the result in the run.

    Args:
        path: The run's folder.
        overrides: Settings to change for these episodes, as a list of `key=value` or a dict.
        episodes: How many episodes to play.
        best: Play the best evaluated policy, and not the latest.
        step: Play the checkpoint or snapshot of this step.
        video: Film each episode, into the run's folder.
        output: Film each episode, into this folder.
        watcher: Is told of the runtime, and of warnings.

    Returns:
        The `mean_return` (None if an episode failed), `returns`, `lengths`, `cut_at` and `videos`.
    """
    folder = RunFolder.open(path)
    changes = [f"eval.episodes={episodes}", *typed(overrides)]
    videos = None
    if output:
        videos = absolute(output)
    elif video:
        videos = folder.videos
    trained = Trained.open(
        folder, changes, watcher.say, Choice(best, step), takes_rllib=not videos, may_vary=True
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
    """Plays the policy of each run of a sweep or a root, within `sweep.memory` and `sweep.cpus`.

    Args:
        path: The folder of a sweep, or a root of runs.
        overrides: Settings to change for these episodes, as a list of `key=value` or a dict.
        episodes: How many episodes each run plays.
        best: Play each run's best evaluated policy, and not its latest.
        step: Play each run's checkpoint or snapshot of this step.
        video: Film each episode, into its run's folder.
        watcher: Is told how it goes.

    Returns:
        The `runs`, each with its `name`, and an `evaluation` or a `problem`.
    """
    changes = [f"eval.episodes={episodes}", *typed(overrides)]
    return evaluating_many.evaluate(
        status.named([path]), changes, Choice(best, step), watcher.say, video=video
    )


def export(
    path: PathLike,
    overrides: Overrides = (),
    *,
    format: exporting.Format | Literal["minari"] = "onnx",
    best: bool = False,
    step: int | None = None,
    output: PathLike | None = None,
    wrapped: bool = False,
    watcher: Watcher = SILENT,
) -> exporting.Export | datasets.Dataset:
    """Writes a run's policy, with its preprocessing, in a form that needs no harness.

    It is written only if it plays as the run's own policy does. With "minari", it writes the run's replay.

    Args:
        path: The run's folder.
        overrides: Settings to change while it is made and checked, as a list of `key=value` or a dict.
        format: "onnx", "c" for one C file, "rlmodule" for an RLlib module, or "minari" for a dataset.
        best: Take the best evaluated policy, and not the latest.
        step: Take the checkpoint or snapshot of this step.
        output: Where to write it. The default is in the run's folder.
        wrapped: Make a policy or a dataset for the env under its wrappers, and not for the raw env.
        watcher: Is told of the runtime, and of warnings.

    Returns:
        The export's `path`, the `step` of its policy, and the names of its `inputs`. A dataset has the
        number of its `steps` and `episodes` in place of those.
    """
    if format not in ("onnx", "c", "rlmodule", "minari"):
        raise Refused(f"There is no format {format!r}. Choose onnx, c, rlmodule or minari.")
    folder = RunFolder.open(path)
    given = absolute(output) if output else None
    if format == "minari":
        if best:
            raise Refused(
                "The best policy has no replay. Leave out --best, or name a checkpoint with --step."
            )
        return datasets.export(folder, [ON_CPU, *typed(overrides)], step, given, watcher.say, wrapped=wrapped)
    choice = Choice(best, step)
    target = exporting.destination(folder, given, format, choice)
    changes = [ON_CPU, *typed(overrides)]
    trained = Trained.open(folder, changes, watcher.say, choice, takes_rllib=format == "rlmodule")
    if isinstance(trained.config.agent, RllibConfig):
        return exporting.export_rllib(trained, target, wrapped=wrapped)
    return exporting.export(trained, format, target, wrapped=wrapped)


def load_policy(
    path: PathLike, *, best: bool = False, step: int | None = None, wrapped: bool = False
) -> "Actor":
    """Loads a run's greedy policy into this process.

    That imports torch, and the run's own code if it has an agent, a module or a learner.

    Args:
        path: The run's folder.
        best: Take the best evaluated policy, and not the latest.
        step: Take the checkpoint or snapshot of this step.
        wrapped: Give a policy for the env under its wrappers, and not for the raw env.

    Returns:
        A policy with `reset()` and `act(observation, action_mask=None)`.
    """
    torch_choice.require_here(None, SILENT.say)
    from harness.rl.policy import Actor, own_code

    trained = Trained.open(RunFolder.open(path), [ON_CPU], SILENT.say, Choice(best, step))
    spec = trained.plan.footprint.spec
    assert spec
    interface = exporting.interface_for_loading(trained, wrapped=wrapped)
    trained.worker_inputs()  # Checks the archive.
    with own_code(trained.config, trained.folder):
        return Actor(trained.config, spec, interface, trained.policy)


def load_weights(path: PathLike, *, step: int | None = None) -> "dict[str, np.ndarray]":
    """Reads a run's weights, without torch.

    Args:
        path: The run's folder.
        step: Take the checkpoint or snapshot of this step, and not the latest checkpoint.

    Returns:
        The arrays that `weights_sha256` covers, by name.
    """
    folder = RunFolder.open(path)
    return without_plain_state(Choice(step=step).policy(folder, record.read(folder)).weights)
