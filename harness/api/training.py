"""Training, resuming and stopping."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness import lifecycle
from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config.compose import compose
from harness.plan.planner import Planned, plan_new
from harness.runs import folder as folders
from harness.runs import record
from harness.runs.folder import RunFolder, SweepFolder
from harness.runs.record import Record, RunState
from harness.supervise.progress import SILENT, SweepWatcher, Watcher

if TYPE_CHECKING:
    from harness.sweep.closing import SweepResult


@dataclass(frozen=True)
class Result:
    path: Path
    state: RunState
    message: str | None
    exit_code: int
    record: Record  # what run.json holds


def train(
    overrides: Sequence[str] = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: Watcher = SILENT,
    on_plan: Callable[[Planned], None] = lambda _: None,
    detach: bool = False,
) -> Result:
    """Plans and trains a new run. With `detach`, it returns once a background process has taken it over."""
    sources = arguments.sources(config_dir, config_file, watcher)
    on_plan(planned := plan_new(compose(overrides, sources), watcher.say))
    with lifecycle.create(planned, arguments.command(overrides, sources)) as run:
        if not detach:
            return _train(run, watcher)
    return _detach(run.folder)


def resume(
    path: PathLike,
    overrides: Sequence[str] = (),
    *,
    watcher: SweepWatcher = SILENT,
    from_start: bool = False,
    detach: bool = False,
) -> "Result | SweepResult":
    """Goes on with a run from its last good checkpoint, or with each unfinished job of a sweep."""
    if isinstance(folder := folders.find(path), SweepFolder):
        from harness.sweep import resuming

        return resuming.resume(folder, overrides, watcher, from_start=from_start, detach=detach)
    with lifecycle.reopen(folder, overrides, watcher, from_start=from_start) as run:
        if not run:
            message = f"{folder.name} is already done. A larger train.steps continues it."
            return Result(folder.path, "done", message, 0, record.read(folder))
        for warning in run.planned.warnings:
            watcher.say(f"Warning: {warning}")
        if not detach:
            return _train(run, watcher)
    return _detach(folder)


def stop(path: PathLike) -> bool:
    """Has a run or sweep checkpoint and end, and waits for that. False if it was not running."""
    return lifecycle.stop(folders.find(path))


def _train(run: lifecycle.Run, watcher: Watcher) -> Result:
    ending = run.train(watcher)
    return Result(run.folder.path, ending.state, ending.message, ending.exit_code, run.record)


def _detach(folder: RunFolder) -> Result:
    pid = lifecycle.detach(folder, lambda: record.read(folder).starts)
    return Result(folder.path, "running", lifecycle.in_background(folder, pid), 0, record.read(folder))
