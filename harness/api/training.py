"""Training, resuming and stopping."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import lifecycle
from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config.compose import compose
from harness.config.mappings import Overrides, typed
from harness.errors import Refused
from harness.plan.planner import Planned, plan_new
from harness.runs import folder as folders
from harness.runs import record
from harness.runs.folder import RunFolder, SweepFolder
from harness.runs.record import Record, RunState
from harness.supervise.progress import SILENT, SweepWatcher, Watcher
from harness.supervise.supervisor import Ending

if TYPE_CHECKING:
    from harness.sweep.lifecycle import SweepResult
    from harness.unsupervised import Session


@dataclass(frozen=True)
class Result:
    path: Path
    state: RunState
    message: str | None
    exit_code: int
    record: Record  # what run.json holds


def train(
    overrides: Overrides = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: Watcher = SILENT,
    on_plan: Callable[[Planned], None] = lambda _: None,
    detach: bool = False,
    debug: bool = False,
) -> Result:
    """Plans and trains a new run. With `detach`, it returns once a background process has taken it over.

    With `debug`, it runs in this process, with no supervisor.
    """
    sources, overrides = arguments.sources(config_dir, config_file, watcher), typed(overrides)
    config, command = compose(overrides, sources), arguments.command(overrides, sources)
    if debug:
        return _debugged(*_unsupervised(detach).debug_new(config, command, watcher))
    on_plan(planned := plan_new(config, watcher.say))
    with lifecycle.create(planned, command) as run:
        if not detach:
            return _train(run, watcher)
    return _detach(run.folder)


def resume(
    path: PathLike,
    overrides: Overrides = (),
    *,
    watcher: SweepWatcher = SILENT,
    from_start: bool = False,
    detach: bool = False,
    debug: bool = False,
) -> "Result | SweepResult":
    """Goes on with a run from its last good checkpoint, or with each unfinished job of a sweep."""
    overrides = typed(overrides)
    if debug:
        return _debugged(
            *_unsupervised(detach or from_start).debug_stored(RunFolder.open(path), overrides, watcher)
        )
    if isinstance(folder := folders.find(path), SweepFolder):
        from harness.sweep.lifecycle import resume as resume_sweep

        return resume_sweep(folder, overrides, watcher, from_start=from_start, detach=detach)
    with lifecycle.reopen(folder, overrides, watcher, from_start=from_start) as run:
        if not run:
            done = record.read(folder)
            message = (
                f"{folder.name} is already done. {done.end_reason or 'A larger train.steps continues it.'}"
            )
            return Result(folder.path, "done", message, 0, done)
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


def _unsupervised(has_other_flag: bool) -> Any:
    """Imported only now, since it brings the trainer's code into this process."""
    if has_other_flag:
        raise Refused("--debug goes with neither --detach nor --from-start.")
    return importlib.import_module("harness.unsupervised")


def _debugged(session: "Session", ending: Ending) -> Result:
    return Result(session.folder.path, ending.state, ending.message, ending.exit_code, session.record)


def _detach(folder: RunFolder) -> Result:
    pid = lifecycle.detach(folder, lambda: record.read(folder).starts)
    return Result(folder.path, "running", lifecycle.in_background(folder, pid), 0, record.read(folder))
