"""The three ways to run a sweep's jobs: in this process, in a detached one, or on Slurm."""

from harness.config.schema import Config
from harness.host.runs import lifecycle, submitting
from harness.host.slurm import submissions
from harness.host.supervise.signals import on_stop_signals
from harness.host.sweep import closing, slurm_arrays
from harness.host.sweep.closing import SweepResult
from harness.host.sweep.launcher import Launcher
from harness.host.sweep.slurm_arrays import Arrays
from harness.storage import job_status, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import SweepRecord


def run_here(
    folder: SweepFolder, sweep: SweepRecord, launcher: Launcher, *, is_repeatable: bool
) -> SweepResult:
    """Runs the jobs on the launcher's Ray, and closes the sweep. The caller holds the owner's lock.

    If the command `is_repeatable`, a Slurm job that it runs in is requeued when its time runs out.
    """
    steps_before = sum(job.steps for job in job_status.of_sweep(folder))
    if is_repeatable:
        launcher.deadline.note_job(folder)
    with on_stop_signals(launcher.stops.numbers.append):
        interrupted, trouble = launcher.run(sweep)
        why = launcher.deadline.reason or ""
        result = closing.close(folder, sweep, interrupted=interrupted, trouble=trouble, why=why)
    is_requeued = False
    if result.interrupted and is_repeatable and not launcher.was_asked_to_stop:
        has_progressed = _has_progressed(result, steps_before)
        is_requeued = launcher.deadline.go_on(folder, has_progressed, launcher.say_once)
    if not is_requeued:
        submissions.forget(folder)
    return result


def for_slurm(folder: SweepFolder, sweep: SweepRecord, configs: dict[int, Config]) -> Arrays:
    """Returns the jobs as Slurm arrays, and sets the sweep's allotment. Without Slurm, it returns none."""
    launcher = next(iter(configs.values())).launcher
    if not launcher.is_slurm:
        return {}
    is_search = sweep.kind == "search"
    arrays = slurm_arrays.group(folder, configs, is_search=is_search)
    sweep.allotment = slurm_arrays.share_out(
        arrays, sweep.checked_settings, launcher.at_once, is_search=is_search
    )
    return arrays


def hand_over(folder: SweepFolder, sweep: SweepRecord, arrays: Arrays) -> SweepResult:
    """Sends the arrays to Slurm or, with none, detaches the sweep. The owner's lock must be free."""
    if arrays:
        return under_way(folder, _submit(folder, sweep, arrays))
    pid = lifecycle.detach(folder, lambda: sweeps.read(folder).starts)
    return under_way(folder, lifecycle.in_background(folder, pid))


def under_way(folder: SweepFolder, message: str) -> SweepResult:
    """Returns the result of a sweep that goes on without this process."""
    return SweepResult(folder.path, "running", message, job_status.of_sweep(folder))


def _submit(folder: SweepFolder, sweep: SweepRecord, arrays: Arrays) -> str:
    with submissions.held(folder):
        already_sent = submitting.already_sent(folder)
        if already_sent:
            return already_sent
        sweep.state = "running"
        sweep.message = None
        sweep.starts += 1
        sweep.write(folder)
        folder.stop_request.unlink(missing_ok=True)
        return slurm_arrays.submit(folder, arrays, sweep.allotment.slots)


def _has_progressed(result: SweepResult, steps_before: int) -> bool:
    if sum(job.steps for job in result.jobs) > steps_before:
        return True
    # A script without harness.job has no steps to show its progress by.
    return any(job.state == "stopped" and not job.total_steps for job in result.jobs)
