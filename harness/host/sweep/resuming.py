"""What `resume` does to a stored sweep before any job starts again. The caller holds the owner's lock."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.config import compose, schema
from harness.config.schema import Config
from harness.config.sweeps import SearchConfig
from harness.errors import HarnessError, Refused
from harness.host.runs import code_updates
from harness.host.sweep import search_space, slurm_arrays, verdicts
from harness.host.sweep.launcher import end_leftovers
from harness.storage import job_status, locks, record, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.sweeps import SweepRecord

Say = Callable[[str], None]


def wait_for_last_dispatcher(folder: SweepFolder, sweep: SweepRecord, say: Say) -> None:
    """Waits until a killed launcher's jobs are gone, since new ones will take their memory."""
    if locks.is_written(folder):
        say("Waiting for the last start's jobs to write their checkpoints.")
    with locks.write(folder):
        if sweep.state == "running":
            end_leftovers(folder, patient=True)
            _remove_scratch(sweep)


def amend(folder: SweepFolder, sweep: SweepRecord, overrides: Sequence[str], say: Say) -> None:
    """Applies overrides to the sweep's record, which the caller writes, and to its jobs' configs."""
    search_before = sweep.checked_settings.search
    for_sweep = [line for line in overrides if line.lstrip("+").startswith(("sweep.", "search."))]
    for_jobs = [line for line in overrides if line not in for_sweep]
    if sweep.kind == "search" and for_jobs:
        _require_trials_stay_alike(for_jobs)
        sweep.base_config = compose.amend(schema.validate(sweep.base_config), for_jobs).plain()
        for_jobs = [line for line in for_jobs if not line.startswith("launcher")]  # That is the search's own.
    sweep.settings = compose.amend_sweep(sweep.checked_settings, for_sweep).model_dump(mode="json")
    if for_jobs:
        _amend_jobs(folder, for_jobs)
    if sweep.kind == "search":
        _update_search(folder, sweep, search_before, say)


def reopen_jobs(folder: SweepFolder, sweep: SweepRecord) -> dict[int, Config]:
    """Gives failed jobs another try. Returns the config of each job that is left, by its number."""
    entries = sweeps.entries(folder)
    if sweep.kind == "search":
        sweeps.enter(folder, [entry.judged(None) for entry in entries if entry.verdict == "failed"])
        return dict.fromkeys(_trials_left(folder, sweep), schema.validate(sweep.base_config))

    changed = []
    left = {}
    for entry in entries:
        job = folder.job(entry.number)
        if not job.exists() or job_status.of_job(folder, entry).is_finished:
            continue
        try:
            left[entry.number] = record.read_config(job, record.read(job))
        except HarnessError as error:
            changed.append(entry.judged("failed", str(error)))
        else:
            if entry.verdict:
                changed.append(entry.judged(None))
    sweeps.enter(folder, changed)
    return left


def _remove_scratch(sweep: SweepRecord) -> None:
    """Removes the temporary folder that Ray's keeper has left, if that was itself killed."""
    if not sweep.scratch:
        return
    path = Path(sweep.scratch)
    if path.name.startswith("harness-") and (path / "pulse").exists():
        shutil.rmtree(path, ignore_errors=True)


def _require_trials_stay_alike(overrides: Sequence[str]) -> None:
    for line in overrides:
        if not line.startswith(("launcher", "train.time_limit")):
            raise Refused(
                f"{line} would make trials unlike. A resumed search may change sweep.*, search.trials, "
                "launcher and train.time_limit."
            )


def _amend_jobs(folder: SweepFolder, overrides: Sequence[str]) -> None:
    """Changes the config of every job that has a folder. All changes are checked before any is written."""
    jobs = [folder.job(entry.number) for entry in sweeps.entries(folder)]
    jobs = [job for job in jobs if job.exists()]
    configs = [code_updates.amend_but_code(job, record.read(job), overrides) for job in jobs]
    for job, config in zip(jobs, configs, strict=True):
        _check_change(job, config)
    if configs and configs[0].launcher.is_slurm:  # Slurm may refuse the change.
        slurm_arrays.group(folder, dict(enumerate(configs)), is_search=False)
    for job, config in zip(jobs, configs, strict=True):
        _rewrite(job, config)


def _check_change(job: RunFolder, config: Config) -> None:
    if not config.budget.memory:
        raise Refused("A resumed sweep needs a size for budget.memory.")
    run = record.read(job)
    if config.train.steps < run.checkpoint_step <= run.config["train"]["steps"]:
        raise Refused(
            f"train.steps={config.train.steps} is behind job {job.name}, at step {run.checkpoint_step:,}."
        )


def _rewrite(job: RunFolder, config: Config) -> None:
    with locks.own(job):
        run = record.read(job)
        if run.state == "done" and config.train.steps > run.checkpoint_step and not run.end_reason:
            run.state = "stopped"
            run.write(job)
        record.edit_config(job, config)


def _update_search(folder: SweepFolder, sweep: SweepRecord, before: SearchConfig, say: Say) -> None:
    """Brings a resumed search's index up to date, so that all of its scores are taken in one way."""
    search = sweep.checked_settings.search
    if search.trials > before.trials:
        distinct = search_space.distinct_trials(search.trials, search_space.dimensions(search), say)
        sweep.set_trials(max(before.trials, distinct))
    if sweep.rules != sweeps.RULES and _trials_left(folder, sweep):
        verdicts.renew(folder, sweep, say)
    scores_again = search.episodes != before.episodes and sweep.rules == sweeps.RULES
    verdicts.settle(folder, sweep, scores_again=scores_again)


def _trials_left(folder: SweepFolder, sweep: SweepRecord) -> list[int]:
    """Returns the numbers of the trials that have not begun, have further to go, or get another try."""
    over = {entry.number for entry in sweeps.entries(folder) if entry.is_over and entry.verdict != "failed"}
    return [number for number in range(sweep.checked_settings.search.trials) if number not in over]
