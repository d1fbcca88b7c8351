"""A multirun's jobs as Ray tasks. Ray places them, and moves those of a node that it loses."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import ray

from harness.runs import record, standings, sweeps
from harness.runs.folder import SweepFolder
from harness.runs.sweeps import Entry
from harness.sweep.allotment import Need
from harness.sweep.job import run_job
from harness.sweep.placement import MAX_LOSSES, Placement


def run(folder: SweepFolder, placement: Placement, should_stop: Callable[[], bool]) -> None:
    task = ray.remote(run_job)
    startable = (entry for entry in sweeps.entries(folder) if not entry.verdict)
    left = (entry for entry in startable if not standings.of_job(folder, entry).is_finished)
    handed: dict[Any, Entry] = {}
    while True:
        for entry in islice(left, 0 if should_stop() else placement.most_handed - len(handed)):
            job = folder.job(entry.number)
            options = placement.options(Need.of(record.read_config(job, record.read(job))))
            handed[task.options(max_retries=MAX_LOSSES, **options).remote(placement.order, entry.number)] = (
                entry
            )
        if not handed:
            return
        for ended in ray.wait(list(handed), timeout=0.5)[0]:
            entry, outcome = handed.pop(ended), _outcome(ended)
            if outcome["state"] == "failed":
                sweeps.enter(
                    folder, [entry.model_copy(update={"verdict": "failed", "cause": outcome["cause"]})]
                )
        if should_stop() and placement.is_cluster:  # One that waits for a node would wait for ever.
            for waiting, entry in handed.items():
                if standings.of_job(folder, entry).state != "running":
                    ray.cancel(waiting)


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
