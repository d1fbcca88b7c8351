"""A multirun's jobs as Ray tasks. Ray places them, and moves those of a node that it loses."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import ray

from harness.errors import HarnessError
from harness.host.sweep.job import run_job
from harness.host.sweep.resources import MAX_LOSSES, Need, Placement
from harness.storage import job_status, record, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Entry


def run(folder: SweepFolder, placement: Placement, should_stop: Callable[[], bool]) -> None:
    """Hands the unfinished jobs to Ray, a few at a time, and returns once it has none left."""
    remote_job = ray.remote(run_job)
    unfinished = _unfinished(folder)
    handed: dict[Any, Entry] = {}  # by Ray's reference to the task
    while True:
        if not should_stop():
            for entry, need in islice(unfinished, placement.most_handed - len(handed)):
                placed = remote_job.options(max_retries=MAX_LOSSES, **placement.options(need))
                handed[placed.remote(placement.order, entry.number)] = entry
        if not handed:
            return
        ended, _ = ray.wait(list(handed), timeout=0.5)
        for task in ended:
            entry = handed.pop(task)
            outcome = _outcome(task)
            if outcome["state"] == "failed":
                sweeps.enter(folder, [entry.judged("failed", outcome["cause"])])
        if should_stop() and placement.is_cluster:
            _cancel_waiting(folder, handed)


def _unfinished(folder: SweepFolder) -> Iterator[tuple[Entry, Need]]:
    for entry in sweeps.entries(folder):
        if entry.verdict or job_status.of_job(folder, entry).is_finished:
            continue
        run_folder = folder.job(entry.number)
        try:
            config = record.read_config(run_folder, record.read(run_folder))
        except HarnessError as error:  # Its folder was damaged or edited since it was planned.
            sweeps.enter(folder, [entry.judged("failed", str(error))])
        else:
            yield entry, Need.of(config)


def _cancel_waiting(folder: SweepFolder, handed: dict[Any, Entry]) -> None:
    """Cancels the tasks that have not started. One that waits for a node would never see the stop."""
    for task, entry in handed.items():
        if job_status.of_job(folder, entry).state != "running":
            ray.cancel(task)


def _outcome(task: Any) -> dict[str, Any]:
    try:
        return ray.get(task)
    except ray.exceptions.TaskCancelledError:
        return {"state": "stopped"}
    except ray.exceptions.RayError as error:
        last_line = str(error).strip().splitlines()[-1]
        return {"state": "failed", "cause": f"Ray could not run it: {last_line:.600}"}
