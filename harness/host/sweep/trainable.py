"""One trial of a search, as Tune sees it: each of its steps is the run reaching the next rung."""

from pathlib import Path
from typing import Any

from ray import tune

from harness.host.sweep import trials
from harness.host.sweep.job import POLL_S, Job
from harness.host.sweep.trial_scores import Scorer
from harness.storage import sweeps
from harness.storage.folder import SweepFolder


class Trial(tune.Trainable):
    """A class, since Tune lets `cleanup` run to its end, and would cut a function's `finally` short."""

    def setup(self, config: dict[str, Any]) -> None:
        self._values = config["values"]
        self._scorer = Scorer.of(sweeps.read(SweepFolder(Path(config["order"]["sweep"]))))
        self._ahead = list(self._scorer.rungs)
        self._job = Job(config["order"], config["number"], self._lay_out)

    def step(self) -> dict[str, Any]:
        job = self._job
        while True:
            has_ended = job.ends_within(POLL_S)
            if has_ended and job.outcome["state"] != "done":
                return {"done": True, **job.outcome}
            while self._is_at_next_rung(has_ended):
                mark = self._scorer.at_rung(job.folder, self._ahead.pop(0))
                if mark:
                    return {"mark": list(mark), "has_ended": has_ended}
            if has_ended:
                return {"done": True, **job.outcome}

    def cleanup(self) -> None:
        self._job.halt()

    def _is_at_next_rung(self, has_ended: bool) -> bool:
        if not self._ahead or not (has_ended or self._job.step >= self._ahead[0]):
            return False
        return self._scorer.has_reached(self._job.folder, self._ahead[0])

    def _lay_out(self, job: Job) -> None:
        trials.lay_out(job.sweep, job.folder, self._values, job.wait, job.say)
