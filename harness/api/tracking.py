"""Sending past runs to a tracker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.api.arguments import PathLike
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
    """Sends what the trackers still lack of these runs, sweeps or roots. `overrides` are of `track.*`."""
    changes = typed(overrides)
    if others := [each for each in changes if not each.lstrip("+").startswith("track.")]:
        raise Refused(f"{others[0]} is no setting of a tracker. `track` takes only track.*.")
    runs = status.runs_of(status.named([paths] if isinstance(paths, str | Path) else paths))
    alike: dict[TrackConfig, list[RunFolder]] = defaultdict(list)
    for folder in runs:
        if (settings := compose.amend(record.read_config(folder, record.read(folder)), changes).track).kinds:
            following.require_installed(settings)
            alike[settings].append(folder)
    if not alike:
        raise Refused("Name a tracker, as in track.mlflow=http://127.0.0.1:5000 or track.wandb=online.")
    return [
        Sent(runs[RunFolder(path)], _place(settings, kind), problem)
        for settings, folders in alike.items()
        for kind in settings.kinds
        for path, problem in following.send(folders, settings, kind).items()
    ]


def _place(settings: TrackConfig, kind: str) -> str:
    return following.NAMES[kind] + "'s offline folder" * (kind == "wandb" and settings.wandb == "offline")
