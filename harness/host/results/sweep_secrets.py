"""A sweep as a report shows it. One from an earlier release may have a secret in its command."""

from contextlib import suppress
from dataclasses import replace

from harness.config import secret_settings
from harness.errors import HarnessError
from harness.storage import job_status, record, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.job_status import JobStatus
from harness.storage.sweeps import SweepRecord
from harness.util.secret_values import Hider


def without_secrets(folder: SweepFolder) -> tuple[SweepRecord, list[JobStatus]]:
    """Returns the sweep's record and its jobs, with the secrets of any job's settings hidden."""
    sweep = sweeps.read(folder)
    jobs = job_status.of_sweep(folder)
    secrets = set()
    for job in jobs:
        secrets.update(_of_job(folder, job))
    hider = Hider(secrets)
    sweep.command = hider.hide_in_tree(sweep.command)
    return sweep, [
        replace(job, overrides=hider.hide_in_tree(job.overrides), cause=hider.hide_in_tree(job.cause))
        for job in jobs
    ]


def _of_job(folder: SweepFolder, job: JobStatus) -> list[str]:
    with suppress(HarnessError):
        config = record.read(folder.job(int(job.job))).config
        return [secret for secrets in secret_settings.find(config).values() for secret in secrets]
    return secret_settings.in_words(job.overrides)  # It never became a run.
