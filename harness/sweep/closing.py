"""A sweep's end: its state, its table, and nothing left running."""

import shlex
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError
from harness.runs import locks, record, standings, sweeps
from harness.runs.folder import SweepFolder
from harness.runs.record import RunState
from harness.runs.standings import Standing
from harness.runs.sweeps import SweepRecord
from harness.sweep import trials


@dataclass(frozen=True)
class SweepResult:
    path: Path
    state: RunState
    message: str | None
    jobs: list[Standing]
    interrupted: bool = False

    @property
    def exit_code(self) -> int:
        return 130 if self.interrupted else int(self.state in ("failed", "stopped"))


def close(
    folder: SweepFolder, sweep: SweepRecord, *, interrupted: bool = False, trouble: str = ""
) -> SweepResult:
    jobs, resume = standings.of_sweep(folder), f"python -m harness resume {shlex.quote(str(folder.path))}"
    planned = sweep.checked_settings.search.trials if sweep.kind == "search" else len(jobs)
    is_over = len(jobs) >= planned and all(job.is_finished or job.state == "failed" for job in jobs)
    sweep.state, sweep.message, sweep.scratch = "done", None, None
    if not is_over:
        sweep.state, sweep.message = (
            "failed" if trouble else "stopped",
            f"{trouble} Go on with: {resume}".strip(),
        )
    elif any(job.state == "failed" for job in jobs):
        sweep.state, sweep.message = "failed", f"To try the failed jobs again: {resume}"
    try:
        if sweep.kind == "search" and (best := trials.write_best(folder, sweep)):
            sweep.message = "\n".join(filter(None, [best, sweep.message]))
        sweep.write(folder)
        standings.write_table(folder, jobs)
    except HarnessError as error:  # The table can still be shown.
        sweep.state, sweep.message = "failed", f"{error} Mend that, then go on with: {resume}"
    folder.stop_request.unlink(missing_ok=True)
    shutil.rmtree(folder.tune, ignore_errors=True)
    return SweepResult(folder.path, sweep.state, sweep.message, jobs, interrupted and not is_over)


def end_leftovers(folder: SweepFolder, *, patient: bool) -> None:
    """After a dispatcher has died, its jobs' trainers are writing their last checkpoints."""
    jobs = [job for entry in sweeps.entries(folder) if (job := folder.job(entry.number)).exists()]
    deadline = time.monotonic() + patient * locks.LAST_CHECKPOINT_WAIT_S
    for job in jobs:
        with suppress(HarnessError):
            if (run := record.read(job)).state != "running":
                continue
            while (locks.is_owned(job) or locks.is_written(job)) and time.monotonic() < deadline:
                time.sleep(0.1)
            if run.plan["runtime"] == "docker" and not locks.is_owned(job):
                from harness.supervise.runtimes.containers import DockerRuntime

                DockerRuntime().remove_leftovers(job)


def remove_scratch(sweep: SweepRecord) -> None:
    """What a keeper that was itself killed has left."""
    if (
        sweep.scratch
        and (path := Path(sweep.scratch)).name.startswith("harness-")
        and (path / "pulse").exists()
    ):
        shutil.rmtree(path, ignore_errors=True)
