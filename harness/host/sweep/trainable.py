"""One trial of a search, as Tune sees it: a single step, which lasts until the trial ends or is pruned."""

from typing import Any

from ray import tune

from harness.host.sweep.job import POLL_S, RayJob
from harness.storage.sweeps import Entry


class TuneTrial(tune.Trainable):
    """It is a class, since Tune lets `cleanup` run to its end, and would cut a function's `finally` short."""

    def setup(self, config: dict[str, Any]) -> None:
        entry = Entry.model_validate_json(config["entry"])
        self._job = RayJob(config["order"], entry.number, entry)

    def step(self) -> dict[str, Any]:
        while not self._job.ends_within(POLL_S):
            pass
        result: dict[str, Any] = {"done": True, **self._job.outcome}
        trial = self._job.trial
        if trial and trial.pruned_at:
            result["pruned_at"] = list(trial.pruned_at)
        return result

    def cleanup(self) -> None:
        self._job.halt()
