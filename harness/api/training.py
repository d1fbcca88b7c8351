"""Training, forking, resuming and stopping."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config import compose, requirements
from harness.config.mappings import Overrides, typed
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import location
from harness.host.plan.planner import Planned, plan_new
from harness.host.runs import code_updates, false_starts, forking, lifecycle, rerunning, submitting
from harness.host.slurm import allocation, commands, submissions
from harness.host.supervise.deadline import Deadline, requeued_if_interrupted
from harness.host.supervise.progress import SILENT, SweepWatcher, Watcher
from harness.host.supervise.supervisor import Ending
from harness.storage import folder as folders
from harness.storage import record
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.record import Record, RunState

if TYPE_CHECKING:
    from harness.api.unsupervised import Session
    from harness.host.sweep.closing import SweepResult


@dataclass(frozen=True)
class Result:
    """How a run has ended, or that it goes on elsewhere, in which case its state is "running"."""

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
    """Plans and trains a new run. With launcher=slurm, it returns once Slurm has the job.

    Args:
        overrides: The run's settings, as a list of `key=value` or a dict.
        config_dir: Your own config folder. The default is ./conf.
        config_file: A whole config, which the overrides change.
        watcher: Follows the run.
        on_plan: Is called with the plan, before the training starts.
        detach: Return once a background process has taken the run over.
        debug: Train in this process, with no supervisor.

    Returns:
        The run's `path`, `state`, `message` and `exit_code`, and its run.json as `record`.
    """
    deadline = Deadline()
    sources = arguments.sources(config_dir, config_file, watcher)
    overrides = typed(overrides)
    config = compose.compose(overrides, sources)
    command = arguments.command(overrides, sources)
    if config.launcher.at_once:
        raise Refused("launcher.at_once is a setting of a sweep. Add -m, or leave it out.")
    is_repeatable = config.run.if_exists == "resume"
    with requeued_if_interrupted(watcher.say, is_repeatable=is_repeatable):
        _clear_false_start(config)
        if is_repeatable:
            config = rerunning.named(config, location.earlier)
            path = location.earlier(config)
            if path:
                rerunning.clear_false_start(RunFolder(path))
                if path.exists() and debug:
                    raise Refused(f"{path} exists. Debug it with: python -m harness resume --debug {path}")
                if path.exists():
                    return _resume(RunFolder.open(path), [], watcher, deadline, detach=detach, asked=config)
        if debug:
            session, ending = _unsupervised(detach).debug_new(config, command, watcher)
            return _debugged(session, ending)
        planned = plan_new(config, watcher.say)
        on_plan(planned)
        return _start(planned, command, watcher, deadline, detach=detach)


def fork(
    path: PathLike,
    overrides: Overrides = (),
    *,
    step: int | None = None,
    watcher: Watcher = SILENT,
    on_plan: Callable[[Planned], None] = lambda _: None,
    detach: bool = False,
) -> Result:
    """Trains a new run from a checkpoint of another, under changed settings.

    Args:
        path: The folder of the run to start from.
        overrides: The settings to change, as a list of `key=value` or a dict.
        step: Start from the checkpoint of this step, and not from the latest.
        watcher: Follows the new run.
        on_plan: Is called with the plan, before the training starts.
        detach: Return once a background process has taken the run over.

    Returns:
        The new run's `path`, `state`, `message` and `exit_code`, and its run.json as `record`.
    """
    deadline = Deadline()
    parent = RunFolder.open(path)
    overrides = typed(overrides)
    stored = record.read(parent)
    (others, code) = compose.without_code(overrides)
    config = record.read_config(parent, stored).but(
        run={"root": str(parent.root), "name": None, "if_exists": "refuse"}, launcher={"at_once": None}
    )
    config = compose.checked(requirements.resolved(compose.changed(config, others), watcher.say))
    if config.run.if_exists == "resume" or config.launcher.at_once:
        raise Refused("A fork takes neither run.if_exists nor launcher.at_once. `resume` goes on with one.")
    code_updates.require_code_for_include(stored, config, code)
    _clear_false_start(config)
    new_code = None
    if code is not None:
        new_code = code_updates.other_code(parent, stored, config, code, watcher.say)
    if code:
        config = config.but(env={"code": str(Path(code).expanduser().resolve())})
    forked = forking.plan(parent, config, step, new_code, watcher.say)
    step = forked.state["step"]
    watcher.say(f"It goes on from step {step:,} of {parent.path}.")
    on_plan(forked.planned)
    command = ["python", "-m", "harness", "fork", str(parent.path), f"--step={step}", *overrides]
    return _start(forked.planned, command, watcher, deadline, detach=detach, fill=forked.fill)


def resume(
    path: PathLike,
    overrides: Overrides = (),
    *,
    watcher: SweepWatcher = SILENT,
    from_start: bool = False,
    detach: bool = False,
    debug: bool = False,
    requeue: bool = False,
) -> "Result | SweepResult":
    """Goes on with a run from its last good checkpoint, or with each unfinished job of a sweep.

    Args:
        path: The folder of a run or a sweep.
        overrides: Settings that may change, such as a larger train.steps, as a list of `key=value` or a dict.
        watcher: Follows the run, or the sweep's jobs.
        from_start: Put all progress aside, and train from step 0.
        detach: Return once a background process has taken the work over.
        debug: Train in this process, with no supervisor.
        requeue: Requeue a Slurm job that runs out of time, which then runs your whole program again.

    Returns:
        What `train` returns for a run, and what `sweep` returns for a sweep.
    """
    requeue = requeue and not from_start  # or each job would begin at step 0
    overrides = typed(overrides)
    false_starts.explain(RunFolder(Path(path).expanduser().resolve()))
    if debug:
        unsupervised = _unsupervised(detach or from_start)
        session, ending = unsupervised.debug_stored(RunFolder.open(path), overrides, watcher)
        return _debugged(session, ending)
    folder = folders.find(path)
    if isinstance(folder, SweepFolder):
        from harness.host.sweep.lifecycle import resume as resume_sweep

        with requeued_if_interrupted(watcher.say, is_repeatable=requeue):
            return resume_sweep(
                folder, overrides, watcher, from_start=from_start, detach=detach, requeue=requeue
            )
    with requeued_if_interrupted(watcher.say, is_repeatable=requeue):
        return _resume(
            folder, overrides, watcher, Deadline(), from_start=from_start, detach=detach, requeue=requeue
        )


def stop(path: PathLike) -> bool:
    """Has a run or a sweep checkpoint and end, and waits for that.

    Args:
        path: The folder of a run or a sweep.

    Returns:
        Whether it was under way.
    """
    folder = folders.find(path)
    was_sent = submitting.stop(folder)
    if was_sent:
        owner = submissions.owner_of(folder)
        if isinstance(owner, SweepFolder) and not submissions.has_notes(owner):
            from harness.host.sweep.closing import close_unowned

            close_unowned(owner)
    return lifecycle.stop(folder) or was_sent


def _clear_false_start(config: Config) -> None:
    """Frees the run's name if a kill left a folder there that never became a run."""
    path = location.earlier(config) if config.run.name else None
    if path:
        false_starts.remove(RunFolder(path))


def _start(
    planned: Planned,
    command: Sequence[str],
    watcher: Watcher,
    deadline: Deadline,
    *,
    detach: bool,
    fill: lifecycle.Fill | None = None,
) -> Result:
    """Makes a planned run's folder, and trains it here or hands it to Slurm or to a background process."""
    if planned.config.launcher.is_slurm:
        commands.check(planned.request())
        lifecycle.lay_out(planned, command, fill)
        return _submit(planned)
    is_repeatable = planned.config.run.if_exists == "resume"
    with lifecycle.create(planned, command, fill) as run:
        ending = None if detach else _train(run, watcher, deadline, is_repeatable=is_repeatable)
    if not ending:
        return _detach(run.folder)
    return _result(run, ending, deadline if is_repeatable else None, watcher)


def _resume(
    folder: RunFolder,
    overrides: Sequence[str],
    watcher: Watcher,
    deadline: Deadline,
    *,
    from_start: bool = False,
    detach: bool = False,
    requeue: bool = True,
    asked: Config | None = None,
) -> Result:
    """Goes on with a stored run. `asked` is the config of a command that was run again."""
    is_changed = from_start or bool(overrides)
    if asked:
        stored = record.read(folder)
        config = record.read_config(folder, stored)
        is_changed = rerunning.with_changes(config, stored, asked, folder) != config
    words = submitting.already_sent(folder, is_changed=is_changed, is_leaving="launcher=here" in overrides)
    if words:
        return Result(folder.path, "running", words, 0, record.read(folder))
    with lifecycle.reopen(folder, overrides, watcher, from_start=from_start, asked=asked) as run:
        if not run:
            done = record.read(folder)
            message = (
                f"{folder.name} is already done. {done.end_reason or 'A larger train.steps continues it.'}"
            )
            return Result(folder.path, "done", message, 0, done)
        for warning in run.planned.warnings:
            watcher.say(f"Warning: {warning}")
        ending = None
        if run.claim and not detach:
            ending = _train(run, watcher, deadline, is_repeatable=requeue)
    if ending:
        return _result(run, ending, deadline if requeue else None, watcher)
    return _detach(folder) if run.claim else _submit(run.planned)


def _train(run: lifecycle.Run, watcher: Watcher, deadline: Deadline, *, is_repeatable: bool) -> Ending:
    if is_repeatable:
        deadline.note_job(run.folder)
    return run.train(watcher, deadline=deadline)


def _result(run: lifecycle.Run, ending: Ending, deadline: Deadline | None, watcher: Watcher) -> Result:
    """Returns a run's result, after having its Slurm job requeued if the run can go on.

    `deadline` is None if the same command would not go on with this run.
    """
    if deadline:
        is_requeued = ending.may_go_on and deadline.go_on(run.folder, ending.has_progressed, watcher.say)
        if not is_requeued:
            submissions.forget(run.folder)
    elif ending.may_go_on and allocation.current():
        watcher.say("The Slurm job is not requeued, since its command would start anew. See docs/slurm.md.")
    return Result(run.folder.path, ending.state, ending.message, ending.exit_code, run.record)


def _submit(planned: Planned) -> Result:
    folder = planned.location.folder
    words = submitting.submit(folder, planned.request())
    return Result(folder.path, "running", words, 0, record.read(folder))


def _unsupervised(has_other_flag: bool) -> Any:
    """Returns the module for --debug, imported only now, since it brings the trainer's code along."""
    if has_other_flag:
        raise Refused("--debug goes with neither --detach nor --from-start.")
    return importlib.import_module("harness.api.unsupervised")


def _debugged(session: "Session", ending: Ending) -> Result:
    return Result(session.folder.path, ending.state, ending.message, ending.exit_code, session.record)


def _detach(folder: RunFolder) -> Result:
    pid = lifecycle.detach(folder, lambda: record.read(folder).starts)
    return Result(folder.path, "running", lifecycle.in_background(folder, pid), 0, record.read(folder))
