"""Goes on with a sweep: finished jobs are left alone, and all others are continued or tried again."""

from collections.abc import Sequence

from harness.config import compose, schema
from harness.errors import HarnessError, Refused
from harness.runs import locks, record, standings, sweeps
from harness.runs.folder import RunFolder, SweepFolder
from harness.runs.sweeps import SweepRecord
from harness.supervise.progress import SweepWatcher
from harness.sweep import closing, starting
from harness.sweep.allotment import Need
from harness.sweep.closing import SweepResult
from harness.sweep.launcher import Launcher


def resume(
    folder: SweepFolder, overrides: Sequence[str], watcher: SweepWatcher, *, from_start: bool, detach: bool
) -> SweepResult:
    if from_start:
        raise Refused(f"--from-start is for one run. Name the job, as in {folder.job(0).path}.")
    with locks.own(folder):
        sweep = sweeps.read(folder)
        _wait_for_last_dispatcher(folder, sweep, watcher)
        _amend(folder, sweep, overrides)
        if not (needs := _reopen_jobs(folder, sweep)):
            return closing.close(folder, sweep)
        if not detach:
            launcher = Launcher(folder, watcher)
            with launcher.started(sweep.kind, sweep.checked_settings.sweep, needs) as pool:
                sweep.allotment = launcher.allot(pool, needs)
                return launcher.run(sweep)
        sweep.write(folder)
    return starting.detached(folder)


def _wait_for_last_dispatcher(folder: SweepFolder, sweep: SweepRecord, watcher: SweepWatcher) -> None:
    """A killed launcher's jobs must be gone before new ones take their memory."""
    if locks.is_written(folder):
        watcher.say("Waiting for the last start's jobs to write their checkpoints.")
    with locks.write(folder):
        if sweep.state == "running":
            closing.end_leftovers(folder, patient=True)
            closing.remove_scratch(sweep)


def _amend(folder: SweepFolder, sweep: SweepRecord, overrides: Sequence[str]) -> None:
    """Every job's change is checked before any is written."""
    own = [each for each in overrides if each.lstrip("+").startswith(("sweep.", "search."))]
    for_jobs = [each for each in overrides if each not in own]
    if sweep.kind == "search" and for_jobs:
        raise Refused(
            f"{for_jobs[0]} would make trials unlike. A resumed search may change sweep.* and search.trials."
        )
    sweep.settings = compose.amend_sweep(sweep.checked_settings, own).model_dump(mode="json")
    jobs = [
        job for entry in sweeps.entries(folder) if for_jobs and (job := folder.job(entry.number)).exists()
    ]
    configs = [compose.amend(record.read_config(job, record.read(job)), for_jobs) for job in jobs]
    for job, config in zip(jobs, configs, strict=True):
        if not config.budget.memory:
            raise Refused("A resumed sweep needs a size for budget.memory.")
        if config.train.steps < (run := record.read(job)).checkpoint_step <= run.config["train"]["steps"]:
            raise Refused(
                f"train.steps={config.train.steps} is behind job {job.name}, at step {run.checkpoint_step:,}."
            )
    for job, config in zip(jobs, configs, strict=True):
        _rewrite(job, config)


def _rewrite(job: RunFolder, config: schema.Config) -> None:
    with locks.own(job):
        run = record.read(job)
        if run.state == "done" and config.train.steps > run.checkpoint_step:
            run.state = "stopped"
            run.write(job)
        record.edit_config(job, config)


def _reopen_jobs(folder: SweepFolder, sweep: SweepRecord) -> list[Need]:
    """Gives failed jobs another try. Returns what each job that is left needs."""
    entries, changed, needs = sweeps.entries(folder), [], []
    for entry in entries:
        job = folder.job(entry.number)
        if sweep.kind == "search":
            changed += [entry.judged(None)] if entry.verdict == "failed" else []
        elif job.exists() and not standings.of_job(folder, entry).is_finished:
            try:
                needs.append(Need.of(record.read_config(job, record.read(job))))
                changed += [entry.judged(None)] if entry.verdict else []
            except HarnessError as error:
                changed.append(entry.judged("failed", str(error)))
    sweeps.enter(folder, changed)
    if sweep.kind == "search":
        over = sum(entry.score is not None for entry in entries)
        return [Need.of(schema.validate(sweep.base_config))] * (sweep.checked_settings.search.trials - over)
    return needs
