"""A search as a Tune experiment, in which Optuna chooses the points. Each trial prunes itself: see `trials`.

Tune's own state is thrown away with the scratch folder. A resumed search takes what it needs from the index
and the trials' tables.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray import tune
from ray.air._internal import usage
from ray.tune.logger import JsonLoggerCallback

from harness.host.sweep import sampling, verdicts
from harness.host.sweep.resources import MAX_LOSSES, Need, Placement
from harness.host.sweep.trainable import TuneTrial
from harness.host.sweep.trial_scores import Mark, Scorer
from harness.storage import sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Entry

TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The one for TensorBoard would import torch.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # No score goes through Tune.
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class Searcher(tune.search.Searcher):
    """Gives each suggestion a number and a line in the index. Unfinished trials come first."""

    def __init__(
        self, folder: SweepFolder, scorer: Scorer, order: dict[str, str], should_stop: Callable[[], bool]
    ) -> None:
        super().__init__("score", scorer.search.mode)
        self._folder = folder
        self._scorer = scorer
        self._order = order
        self._should_stop = should_stop
        self._known = {entry.number: entry for entry in sweeps.entries(folder)}
        self._unfinished = [entry for entry in self._known.values() if not entry.is_over]
        self._live: dict[str, Entry] = {}  # by Tune's id of the trial

    def suggest(self, trial_id: str) -> Any:
        if self._should_stop():
            return self.FINISHED
        if self._unfinished:
            entry = self._unfinished.pop(0)
        else:
            number = next(number for number in itertools.count() if number not in self._known)
            entry = sampling.next_entry(self._scorer.search, list(self._known.values()), number)
            self._enter(entry)
        self._live[trial_id] = entry
        return {"entry": entry.model_dump_json(), "order": self._order}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        entry = self._live.pop(trial_id)
        result = result or {}
        failure = verdicts.failure_of(result.get("state"), result.get("cause"))
        if error:
            failure = "Ray could not run it. See sweep.log."
        pruned_at = Mark(*result["pruned_at"]) if "pruned_at" in result else None
        verdict = verdicts.of_trial(self._folder, entry, self._scorer, failure, pruned_at)
        if verdict:
            self._enter(verdict)

    def save(self, checkpoint_path: str) -> None:
        """Writes an empty file, since the index is all the state there is."""
        Path(checkpoint_path).touch()

    def _enter(self, entry: Entry) -> None:
        sweeps.enter(self._folder, [entry])
        self._known[entry.number] = entry


def run(folder: SweepFolder, placement: Placement, should_stop: Callable[[], bool]) -> None:
    """Has Tune run the trials that are left, and returns once they have ended or stopped."""
    os.environ.update(TUNE_SETTINGS)
    usage.tag_callbacks = lambda callbacks: False  # It would import each installed tracker, for statistics.
    scorer = Scorer.of(sweeps.read(folder))
    over = [entry for entry in sweeps.entries(folder) if entry.is_over]
    left = scorer.search.trials - len(over)
    if left <= 0:
        return
    needs = placement.options(Need.of(scorer.base))
    resources = {"CPU": needs["num_cpus"], "GPU": needs["num_gpus"], "memory": needs["memory"]}
    tune.Tuner(
        tune.with_resources(TuneTrial, tune.PlacementGroupFactory([resources])),
        tune_config=tune.TuneConfig(
            search_alg=Searcher(folder, scorer, placement.order, should_stop),
            num_samples=left,
            max_concurrent_trials=placement.shares.slots,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="t",
            storage_path=str(folder.tune if placement.is_cluster else Path.cwd()),
            verbose=0,
            callbacks=[JsonLoggerCallback()],
            failure_config=tune.FailureConfig(max_failures=MAX_LOSSES),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
