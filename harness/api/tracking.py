"""Sending past runs to a tracker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.api.arguments import PathLike, listed
from harness.config import compose
from harness.config.mappings import Overrides, typed
from harness.config.schema import TrackConfig
from harness.errors import Refused
from harness.host.runs import status
from harness.host.trackers import following
from harness.storage import record
from harness.storage.folder import RunFolder


@dataclass(frozen=True)
class Sent:
    name: str
    tracker: str
    problem: str | None  # None if the tracker now has all of it


def track(paths: PathLike | Sequence[PathLike], overrides: Overrides = ()) -> list[Sent]:
    """Sends MLflow or Weights & Biases what they still lack of past runs.

    Args:
        paths: The folders of runs or sweeps, or roots that hold them.
        overrides: Settings of `track.*`, which change those that each run has.

    Returns:
        For each run and tracker, the run's `name`, the `tracker`, and a `problem` or None.
    """
    changes = typed(overrides)
    others = [each for each in changes if not each.lstrip("+").startswith("track.")]
    if others:
        raise Refused(f"{others[0]} is no setting of a tracker. `track` takes only track.*.")
    runs = status.runs_of(status.named(listed(paths)))
    alike: dict[TrackConfig, list[RunFolder]] = defaultdict(list)
    for folder in runs:
        config = record.read_config(folder, record.read(folder))
        settings = compose.amend(config, changes).track
        if settings.kinds:
            following.require_installed(settings)
            alike[settings].append(folder)
    if not alike:
        raise Refused("Name a tracker, as in track.mlflow=http://127.0.0.1:5000 or track.wandb=online.")
    sent = []
    for settings, folders in alike.items():
        for kind in settings.kinds:
            for path, problem in following.send(folders, settings, kind).items():
                sent.append(Sent(runs[RunFolder(path)], _place(settings, kind), problem))
    return sent


def _place(settings: TrackConfig, kind: str) -> str:
    if kind == "wandb" and settings.wandb == "offline":
        return f"{following.NAMES[kind]}'s offline folder"
    return following.NAMES[kind]
