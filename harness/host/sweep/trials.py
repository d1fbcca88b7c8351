"""A search's trial: its folder, and, where no Tune watches it, its own choice of a point and of going on."""

import shutil
from collections.abc import Callable

from harness.config import schema
from harness.host.claims import claims
from harness.host.plan import location, planner
from harness.host.runs import lifecycle
from harness.host.runtimes import choose
from harness.host.slurm import submissions
from harness.host.sweep import search_space, verdicts
from harness.host.sweep.trial_scores import Mark, Scorer
from harness.storage import inputs, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.sweeps import Entry


def lay_out(
    folder: SweepFolder,
    job: RunFolder,
    values: search_space.Values,
    wait: claims.Wait,
    say: Callable[[str], None],
) -> None:
    shutil.rmtree(job.path, ignore_errors=True)  # A kill may have left half of it.
    sweep = sweeps.read(folder)
    config = search_space.config_with(schema.validate(sweep.base_config), values).here()
    where, given = location.check(job, config), inputs.read(folder, sweep.inputs_sha256)
    turn = claims.Turn(config.budget.memory or 0, wait)
    planned = planner.plan_with(config, where, choose.choose(config, say), given, say, turn=turn)
    lifecycle.lay_out(planned, sweep.command)


class LoneTrial:
    """It learns of the other trials from the sweep's index and their tables."""

    def __init__(self, folder: SweepFolder, number: int) -> None:
        from harness.host.sweep import sampling  # Optuna is slow to import.

        self._folder = folder
        self._job = folder.job(number)
        self._scorer = Scorer.of(sweeps.read(folder))
        self._ahead = list(self._scorer.rungs)
        self.pruned_at: Mark | None = None
        search = self._scorer.search
        with submissions.held(folder):
            known = {entry.number: entry for entry in sweeps.entries(folder)}
            self.entry = known.get(number) or sampling.next_entry(search, list(known.values()), number)
            if number not in known:
                sweeps.enter(folder, [self.entry])
        self.values = search_space.values_of(search_space.dimensions(search), self.entry.point)

    def starts_at(self, step: int) -> None:
        self._ahead = [rung for rung in self._scorer.rungs if rung > step]

    def is_pruned(self, step: int) -> bool:
        """Compares the trial at each rung that it has come to since the last call."""
        while not self.pruned_at and self._is_at_next_rung(step):
            rung = self._ahead.pop(0)
            own = self._scorer.at_rung(self._job, rung)
            others = [entry for entry in sweeps.entries(self._folder) if entry.number != self.entry.number]
            if own and self._scorer.is_outdone(
                own, verdicts.marks_at(self._folder, others, self._scorer, rung)
            ):
                self.pruned_at = own
        return bool(self.pruned_at)

    def verdict(self, state: str, cause: str | None) -> Entry | None:
        """Returns the trial's next line in the index, or None while it has further to go."""
        failure = (cause or "It failed.") if state == "failed" else None
        return verdicts.of_trial(self._folder, self.entry, self._scorer, failure, self.pruned_at)

    def _is_at_next_rung(self, step: int) -> bool:
        return (
            bool(self._ahead)
            and step >= self._ahead[0]
            and self._scorer.has_reached(self._job, self._ahead[0])
        )
