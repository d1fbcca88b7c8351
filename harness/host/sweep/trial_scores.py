"""A trial's score at a step, read from its tables. All trials are scored at the same steps, in one way."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness.config import schema, scripts
from harness.config.schema import Config
from harness.config.sweeps import SearchConfig
from harness.storage import score_columns, tables
from harness.storage.folder import RunFolder
from harness.storage.sweeps import SweepRecord

AUTO = "auto"
RETURN = "return"
EVALUATED = score_columns.WHOLE
# A score of training episodes takes in all that ended in this last share of the steps.
RECENT_SHARE = 0.1

Row = dict[str, float]


class Mark(NamedTuple):
    """A score, and what it rests on."""

    score: float
    step: int
    episodes: int | None = None  # None for a column that is no mean over episodes
    cut_at: int | None = None  # the most steps that count of each episode


class Scorer:
    """Reads the scores of one search's trials, and compares them."""

    def __init__(self, search: SearchConfig, base: Config) -> None:
        self.search = search
        self.base = base
        self.rungs = _rungs(search, base.train.steps)
        self.is_evaluated = is_evaluated(search.metric, base)

    @staticmethod
    def of(sweep: SweepRecord) -> "Scorer":
        return Scorer(sweep.checked_settings.search, schema.validate(sweep.base_config))

    def has_reached(self, job: RunFolder, rung: int) -> bool:
        """Says whether the tables hold all that this rung's score needs."""
        return any(row["step"] >= rung for row in self._rows(job))

    def at_rung(self, job: RunFolder, rung: int) -> Mark | None:
        """Returns a trial's score at a rung, or None if it has no fair one and is not compared there."""
        if not self.has_reached(job, rung):
            return None
        mark = self._at(job, rung)
        return mark if mark and self.has_enough_episodes(mark) else None

    def at_end(self, job: RunFolder) -> Mark | None:
        step = self.base.train.steps
        if scripts.is_plain(self.base):  # It ends where it likes.
            step = int(max((row["step"] for row in self._rows(job)), default=0))
        return self._at(job, step)

    def has_enough_episodes(self, mark: Mark) -> bool:
        return mark.episodes is None or mark.episodes >= self.search.episodes

    def are_alike(self, cut_at: int | None, other_cut_at: int | None) -> bool:
        """Says whether two scores can be compared. Under the user's own limit, all can."""
        return cut_at == other_cut_at or bool(self.base.eval.max_steps)

    def is_outdone(self, own: Mark, others: list[Mark]) -> bool:
        """Says whether ASHA's rule prunes a trial: of those that reach a rung, one in `reduction` goes on."""
        sign = 1 if self.search.mode == "max" else -1
        rivals = [sign * other.score for other in others if self.are_alike(own.cut_at, other.cut_at)]
        if not rivals:
            return False
        percentile = 100 * (1 - 1 / self.search.reduction)
        return sign * own.score < float(np.percentile(rivals, percentile))

    def _rows(self, job: RunFolder) -> Iterator[Row]:
        """Yields a trial's rows. One of a script's writers may be ahead, so there only the metric's count."""
        rows = tables.numbers(job, job.metrics)
        if scripts.is_plain(self.base):
            return (row for row in rows if self.search.metric in row)
        return rows

    def _at(self, job: RunFolder, step: int) -> Mark | None:
        rows = []
        for row in self._rows(job):
            rows.append(row)
            if row["step"] >= step:
                break
        if not rows:
            return None
        mark = self._of_evaluation(rows, step) if self.is_evaluated else self._of_training(job, rows, step)
        return mark if mark and math.isfinite(mark.score) else None

    def _of_evaluation(self, rows: list[Row], step: int) -> Mark | None:
        """Takes the last evaluation that was due. If that one failed, no other stands in for it."""
        settings = self.base.eval
        reached_step = min(step, rows[-1]["step"])  # Its own code may have ended it early.
        due_step = reached_step // settings.every_steps * settings.every_steps
        row = next(row for row in rows if row["step"] >= due_step)
        for column, score in row.items():
            cut_at = score_columns.cut_at(column)
            if cut_at or column == score_columns.whole(self.base):
                return Mark(score, step, settings.episodes, cut_at)
        return None

    def _of_training(self, job: RunFolder, rows: list[Row], step: int) -> Mark | None:
        metric = self.search.metric
        logged = [row for row in rows if metric in row]
        if not logged:
            return None
        returns: list[float] = []
        since_step = 0.0
        if metric == RETURN or metric.startswith("info/"):
            returns, since_step = self._recent_episodes(job, rows[-1]["step"])
        if not returns:
            return Mark(logged[-1][metric], step)
        if metric == RETURN:
            return Mark(statistics.fmean(returns), step, len(returns))
        values = [row[metric] for row in logged if row["step"] > since_step]
        if not values:
            return None
        return Mark(statistics.fmean(values), step, len(returns))

    def _recent_episodes(self, job: RunFolder, step: float) -> tuple[list[float], float]:
        """Returns the returns of the latest episodes, and a step before the first of them ended."""
        recent: deque[Row] = deque()
        for episode in tables.numbers(job, job.episodes):
            if episode["step"] > step:
                break
            recent.append(episode)
            while len(recent) > self.search.episodes and recent[0]["step"] <= (1 - RECENT_SHARE) * step:
                recent.popleft()
        if not recent:
            return [], 0
        return [episode["return"] for episode in recent], recent[0]["step"] - 1


def is_evaluated(metric: str, base: Config) -> bool:
    """Says whether the scores come from the harness's own evaluations. A script may log that name too."""
    return metric == EVALUATED and not base.agent.own_loop


def metric_for(asked: str, base: Config) -> str:
    """Resolves search.metric=auto. The greedy policy's return does not depend on how a trial explores."""
    if asked != AUTO:
        return asked
    if base.evaluates_apart and base.env.own_server and not base.env.own_server.evaluation:
        return RETURN  # Whether there is an evaluation depends on the budget, and the metric must not.
    return EVALUATED if base.eval_every_steps and not base.agent.own_loop else RETURN


def reporting_enough(base: Config, search: SearchConfig) -> Config:
    """Returns the config with which a trial has a score at each rung and at its end, and the same weights."""
    assert search.grace_steps
    base = base.but(train={"log_every_steps": min(base.train.log_every_steps, search.grace_steps)})
    if not is_evaluated(search.metric, base):
        return base
    most_steps_between = min(base.eval.every_steps or search.grace_steps, search.grace_steps)
    evaluations = math.ceil(base.train.steps / most_steps_between)
    episodes = max(base.eval.episodes, search.episodes)
    best_episodes = base.eval.best_episodes
    if best_episodes:
        best_episodes = max(best_episodes, episodes)
    return base.but(
        eval={
            "every_steps": base.train.steps // evaluations,
            "episodes": episodes,
            "best_episodes": best_episodes,
        }
    )


def _rungs(search: SearchConfig, total_steps: int) -> list[int]:
    """Returns the steps at which trials are compared."""
    assert search.grace_steps
    found: list[int] = []
    step = float(search.grace_steps)
    while math.ceil(step) < total_steps:
        found.append(math.ceil(step))
        step *= search.reduction
    return sorted(set(found))
