"""Sending runs to Slurm, and taking them back. JOB_MODULE is what each job runs."""

import shlex
import time

from harness.errors import Refused
from harness.host.plan import slurm_jobs
from harness.host.runs import lifecycle
from harness.host.slurm import allocation, commands, submissions
from harness.storage.folder import Folder, RunFolder
from harness.util import durable

JOB_MODULE = "harness.host.batch"
POLL_S = 2.0


def submit(folder: RunFolder, request: commands.Request) -> str:
    """Sends a run to Slurm, unless that has it already, and returns words for the user."""
    with submissions.held(folder):
        words = already_sent(folder)
        if words:
            return words
        job_id = commands.submit(request, slurm_jobs.command(JOB_MODULE, folder.path))
        submissions.note(folder, job_id, request.name)
    words = f"It is in Slurm's queue, as job {job_id}."
    if allocation.current():
        words += " To train inside the job that sent it instead, stop it and add launcher=here."
    return lifecycle.with_commands(words, folder)


def already_sent(folder: Folder, *, is_changed: bool = False, is_leaving: bool = False) -> str | None:
    """Returns words for the user if Slurm has the run or sweep now, and refuses any change to it then.

    A run that `is_leaving` Slurm may have been copied to a machine that has none.
    """
    try:
        found = submissions.live(folder)
    except Refused as refusal:
        if not is_leaving:
            raise Refused(f"{refusal} To go on without Slurm, add launcher=here.") from refusal
        found = {}
    if not found:
        submissions.forget(folder)
        return None
    if len(found) == 1:
        words = submissions.describe(next(iter(found.values())))
    else:
        words = f"Slurm has {len(found):,} of its jobs."
    if is_changed:
        stop = f"python -m harness stop {shlex.quote(str(folder.path))}"
        raise Refused(f"{words} To change {folder.name}, first stop it: {stop}")
    return lifecycle.with_commands(f"{words} Nothing more was sent.", folder)


def stop(folder: Folder) -> bool:
    """Takes its jobs out of the queue, has those that run checkpoint, and waits. Says whether it had any."""
    try:
        found = submissions.live(folder)
    except Refused:
        if lifecycle.stop(folder):  # The folder reaches a running job where Slurm is out of reach.
            return True
        raise
    was_live = bool(found)
    while found:
        with durable.writing(folder.stop_request):
            folder.stop_request.touch()
        pending_ids = [job.id for job in found.values() if job.state == "PENDING"]
        commands.cancel(pending_ids, only_pending=True)
        time.sleep(POLL_S)
        found = submissions.live(folder)
    submissions.forget(folder)
    if was_live:
        folder.stop_request.unlink(missing_ok=True)
    return was_live
