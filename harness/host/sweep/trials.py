"""One trial of a search: its folder, and the pruning rule, which is the same under Tune and Slurm."""

import shutil
from collections.abc import Callable

from harness.config import schema
from harness.host.claims import claims
from harness.host.plan import location, planner
from harness.host.runs import lifecycle
from harness.host.runtimes import choose
from harness.host.sweep import search_space, verdicts
from harness.host.sweep.trial_scores import Mark, Scorer
from harness.storage import inputs, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Entry


class Trial:
    """A trial that prunes itself. It learns of the others from the search's index and from their tables."""

    def __init__(self, folder: SweepFolder, entry: Entry) -> None:
        self.pruned_at: Mark | None = None
        self._folder = folder
        self._entry = entry
        self._run_folder = folder.job(entry.number)
        self._scorer = Scorer.of(sweeps.read(folder))
        self._rungs_ahead = list(self._scorer.rungs)

    def lay_out(self, wait: claims.Wait, say: Callable[[str], None]) -> None:
        """Plans the trial, and makes its folder."""
        shutil.rmtree(self._run_folder.path, ignore_errors=True)  # A kill may have left half of it.
        sweep = sweeps.read(self._folder)
        values = search_space.values_of(search_space.dimensions(self._scorer.search), self._entry.point)
        config = search_space.config_with(schema.validate(sweep.base_config), values).here()
        where = location.check(self._run_folder, config)
        given = inputs.read(self._folder, sweep.inputs_sha256)
        turn = claims.Turn(config.budget.memory or 0, wait)
        planned = planner.plan_with(config, where, choose.choose(config, say), given, say, turn=turn)
        lifecycle.lay_out(planned, sweep.command)

    def starts_at(self, step: int) -> None:
        """Leaves out the rungs that an earlier start has passed."""
        self._rungs_ahead = [rung for rung in self._scorer.rungs if rung > step]

    def is_pruned(self, step: int) -> bool:
        """Says whether the trial must stop, after comparing it at each rung that it has newly reached."""
        while not self.pruned_at and self._is_at_next_rung(step):
            self._compare_at(self._rungs_ahead.pop(0))
        return self.pruned_at is not None

    def verdict(self, state: str, cause: str | None) -> Entry | None:
        """Returns the trial's next line in the index, or None while it has further to go."""
        failure = verdicts.failure_of(state, cause)
        return verdicts.of_trial(self._folder, self._entry, self._scorer, failure, self.pruned_at)

    def _is_at_next_rung(self, step: int) -> bool:
        if not self._rungs_ahead or step < self._rungs_ahead[0]:
            return False
        return self._scorer.has_reached(self._run_folder, self._rungs_ahead[0])

    def _compare_at(self, rung: int) -> None:
        own = self._scorer.at_rung(self._run_folder, rung)
        if not own:
            return
        others = [entry for entry in sweeps.entries(self._folder) if entry.number != self._entry.number]
        rivals = verdicts.marks_at(self._folder, others, self._scorer, rung)
        if self._scorer.is_outdone(own, rivals):
            self.pruned_at = own
