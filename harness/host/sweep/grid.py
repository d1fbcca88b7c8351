"""A multirun's jobs as Ray tasks. Ray places them, and moves those of a node that it loses."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import ray

from harness.errors import HarnessError
from harness.host.runs import job_status
from harness.host.sweep.job import run_job
from harness.host.sweep.resources import MAX_LOSSES, Need, Placement
from harness.storage import record, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Entry


def run(folder: SweepFolder, placement: Placement, should_stop: Callable[[], bool]) -> None:
    task = ray.remote(run_job)
    left, handed = _left(folder), dict[Any, Entry]()
    while True:
        for entry, need in islice(left, 0 if should_stop() else placement.most_handed - len(handed)):
            job = task.options(max_retries=MAX_LOSSES, **placement.options(need))
            handed[job.remote(placement.order, entry.number)] = entry
        if not handed:
            return
        for ended in ray.wait(list(handed), timeout=0.5)[0]:
            entry, outcome = handed.pop(ended), _outcome(ended)
            if outcome["state"] == "failed":
                sweeps.enter(folder, [entry.judged("failed", outcome["cause"])])
        if should_stop() and placement.is_cluster:  # One that waits for a node would wait for ever.
            for waiting, entry in handed.items():
                if job_status.of_job(folder, entry).state != "running":
                    ray.cancel(waiting)


def _left(folder: SweepFolder) -> Iterator[tuple[Entry, Need]]:
    for entry in sweeps.entries(folder):
        if not (entry.verdict or job_status.of_job(folder, entry).is_finished):
            job = folder.job(entry.number)
            try:
                yield entry, Need.of(record.read_config(job, record.read(job)))
            except HarnessError as error:  # Its folder was damaged or edited since it was planned.
                sweeps.enter(folder, [entry.judged("failed", str(error))])


def _outcome(ended: Any) -> dict[str, Any]:
    try:
        return ray.get(ended)
    except ray.exceptions.TaskCancelledError:
        return {"state": "stopped"}
    except ray.exceptions.RayError as error:
        return {
            "state": "failed",
            "cause": f"Ray could not run it: {str(error).strip().splitlines()[-1]:.600}",
        }
