"""Curves over training: the mean over a group's seeds, with a confidence band if it has enough of them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from harness.config import schema
from harness.host.results import estimates
from harness.host.results.estimates import LEAST_SEEDS, Span
from harness.host.results.groups import Group
from harness.host.results.run_summary import RunSummary
from harness.storage import score_columns, tables

BINS = 60
EPISODES = "return"  # This curve is made from episodes.csv, so that each episode counts alike.
OLD_EVALUATIONS = "eval_return, old"  # what a run from before env.score has in eval_return

Binned = dict[int, tuple[float, float]]  # the mean step and value in each stretch of steps


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    seeds: np.ndarray  # a row for each, with NaN where it has not come so far
    mean: np.ndarray
    # The band, with NaN where there is none.
    low: np.ndarray
    high: np.ndarray

    @property
    def has_band(self) -> bool:
        return len(self.seeds) >= LEAST_SEEDS

    @property
    def last_mean(self) -> float:
        known = self.mean[np.isfinite(self.mean)]
        return float(known[-1]) if len(known) else -math.inf


@dataclass
class _Sum:
    steps: float = 0.0
    values: float = 0.0
    count: int = 0

    @property
    def means(self) -> tuple[float, float]:
        return self.steps / self.count, self.values / self.count


def is_evaluation(metric: str) -> bool:
    return metric in (score_columns.WHOLE, OLD_EVALUATIONS) or bool(score_columns.cut_at(metric))


def of_group(group: Group) -> dict[str, Curve]:
    """Returns a curve for each column of metrics.csv."""
    longest = max(run.record.steps for run in group.runs)
    width = max(1, math.ceil(longest / BINS))
    each_runs = [_of_run(run, width) for run in group.runs]
    limits = [schema.validate(run.record.config).eval.max_steps for run in group.runs]
    extremes = [each for run in group.runs for each in run.extreme_returns]
    span = (min(extremes), max(extremes)) if extremes else None
    found = {}
    for name in dict.fromkeys(name for metrics in each_runs for name in metrics):
        if is_evaluation(name):
            found[name] = _evaluations(name, each_runs, limits, span)
        else:
            runs = [metrics[name] for metrics in each_runs if name in metrics]
            found[name] = curve(runs, span if name == EPISODES else None)
    return found


def _of_run(run: RunSummary, width: int) -> dict[str, Binned]:
    folder = run.folder
    metrics = binned(tables.numbers(folder, folder.metrics), width)
    returns = binned(tables.numbers(folder, folder.episodes), width).get(EPISODES, {})
    # Or the curve would end as the mean of those few seeds that had just finished an episode.
    end = (run.record.steps - 1) // width
    if returns and end > max(returns):
        returns[end] = run.record.steps, returns[max(returns)][1]
    if returns:  # A script may log only means of its returns.
        metrics[EPISODES] = returns
    whole = score_columns.whole(schema.validate(run.record.config))
    if whole != score_columns.WHOLE:
        metrics[OLD_EVALUATIONS] = metrics.pop(score_columns.WHOLE, {})
        metrics[score_columns.WHOLE] = metrics.pop(whole, {})
    return {name: values for name, values in metrics.items() if values}


def _evaluations(
    name: str, each_runs: list[dict[str, Binned]], limits: list[int | None], span: Span | None
) -> Curve:
    """Leaves a gap where any seed has another kind of score, or none, since the rest need not be typical."""
    runs = []
    gaps: Binned = {}
    for metrics, limit in zip(each_runs, limits, strict=True):
        alike = [name]
        if limit and limit == score_columns.cut_at(name):
            alike.append(score_columns.WHOLE)  # Its whole episodes were within the same limit.
        own: Binned = {}
        for column, values in metrics.items():
            if column in alike:
                own = values | own
            elif is_evaluation(column) or column == score_columns.FAILED:
                gaps |= values
        if own:
            runs.append(dict(sorted(own.items())))
    return curve(runs, span, gaps)


def binned(rows: Iterable[Mapping[str, float]], width: int) -> dict[str, Binned]:
    """Returns each column's mean step and mean value in each stretch of `width` steps."""
    sums: dict[str, dict[int, _Sum]] = defaultdict(lambda: defaultdict(_Sum))
    for row in rows:
        step = row.get("step", 0)
        for name, value in row.items():
            if name != "step" and math.isfinite(value):
                total = sums[name][int(step - 1) // width]
                total.steps += step
                total.values += value
                total.count += 1
    return {name: {place: each[place].means for place in sorted(each)} for name, each in sums.items()}


def curve(runs: list[Binned], span: Span | None = None, gaps: Binned | None = None) -> Curve:
    """Returns the curve of these runs. `span` is as in `estimates.mean`, and `gaps` get no mean."""
    gaps = gaps or {}
    every = [*runs, gaps]
    places = sorted({place for run in every for place in run})
    steps = np.array([np.mean([run[place][0] for run in every if place in run]) for place in places])
    # A stretch in which none of a run's episodes ended lies on the line between its neighbours.
    seeds = np.array(
        [np.interp(places, list(run), [value for _, value in run.values()], np.nan, np.nan) for run in runs]
    )
    mean, low, high = np.full((3, len(places)), np.nan)
    for column, place in enumerate(places):
        if place in gaps:
            seeds[[place not in run for run in runs], column] = np.nan
            continue
        values = seeds[:, column]
        estimate = estimates.mean(values[np.isfinite(values)].tolist(), span)
        mean[column] = estimate.value
        if estimate.low is not None:
            low[column] = estimate.low
            high[column] = estimate.high
    return Curve(steps, seeds, mean, low, high)
