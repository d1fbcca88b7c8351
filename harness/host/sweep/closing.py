"""Closes a sweep whose jobs no longer run: writes its state, its table and a search's best config."""

import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError, Refused, WriteFailed
from harness.host.sweep import best_trial, verdicts
from harness.storage import job_status, locks, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.job_status import JobStatus
from harness.storage.record import RunState
from harness.storage.sweeps import SweepRecord


@dataclass(frozen=True)
class SweepResult:
    """Where a sweep and each of its jobs stand when its command returns."""

    path: Path
    state: RunState
    message: str | None
    jobs: list[JobStatus]
    interrupted: bool = False

    @property
    def exit_code(self) -> int:
        if self.interrupted:
            return 130
        return 1 if self.state in ("failed", "stopped") else 0


def close(
    folder: SweepFolder, sweep: SweepRecord, *, interrupted: bool = False, trouble: str = "", why: str = ""
) -> SweepResult:
    """Writes the sweep's state and table. The caller holds the owner's lock.

    `trouble` is a failure of the sweep's own processes, and `why` any other reason for an early end.
    """
    is_search = sweep.kind == "search"
    if is_search:
        with suppress(WriteFailed):  # That is reported below, where the record cannot be written either.
            verdicts.settle(folder, sweep)
    jobs = job_status.of_sweep(folder)
    is_over = _is_over(sweep, jobs)
    resume = f"python -m harness resume {shlex.quote(str(folder.path))}"
    if not is_over:
        sweep.state = "failed" if trouble else "stopped"
        sweep.message = f"{trouble or why} Go on with: {resume}".strip()
    elif any(job.state == "failed" for job in jobs):
        sweep.state = "failed"
        sweep.message = f"To try the failed jobs again: {resume}"
    else:
        sweep.state = "done"
        sweep.message = None
    sweep.scratch = None

    try:
        if is_search:
            _name_best(folder, sweep)
        sweep.write(folder)
        job_status.write_table(folder, jobs)
    except HarnessError as error:  # The table can still be shown.
        sweep.state = "failed"
        sweep.message = f"{error} Fix that, then go on with: {resume}"
    folder.stop_request.unlink(missing_ok=True)
    shutil.rmtree(folder.tune, ignore_errors=True)
    return SweepResult(folder.path, sweep.state, sweep.message, jobs, interrupted and not is_over)


def close_unowned(folder: SweepFolder) -> None:
    """Closes a sweep whose Slurm jobs are over, unless another process owns it."""
    with suppress(Refused), locks.own(folder):
        close(folder, sweeps.read(folder))


def _is_over(sweep: SweepRecord, jobs: list[JobStatus]) -> bool:
    if sweep.kind == "search" and len(jobs) < sweep.checked_settings.search.trials:
        return False
    return all(job.is_finished or job.state == "failed" for job in jobs)


def _name_best(folder: SweepFolder, sweep: SweepRecord) -> None:
    try:
        words = best_trial.write(folder, sweep)
    except best_trial.NoBest as refusal:
        words = str(refusal)
        if sweep.state == "done":
            sweep.state = "failed"
    sweep.message = "\n".join(text for text in (words, sweep.message) if text) or None
