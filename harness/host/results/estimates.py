"""Statistics over seeds, each with an interval that is built to keep its confidence with only five of them.

Student's interval does that for scores that scatter. It fails where seeds share the top or the bottom score,
as in a task that is either solved or not: five solved seeds look certain, though every third may fail. There
the interval allows for one more seed, with the worst return that was ever seen, or with the best. That is
Gaffke's bound, and for scores of two values it is Clopper and Pearson's interval.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2
DRAWS = 4000
LEAST_SEEDS = 5  # With fewer, an interval claims far more than is known.
NEAR_THE_TOP = 0.02  # of the span. A seed that has solved its task may still miss a little in some episodes.
TRIMMED = 0.25  # of the runs at each end, in an interquartile mean

Scores = Sequence[float]  # one for each seed
Span = tuple[float, float]  # the lowest and the highest return that a task is known to give
Interval = tuple[float, float]
# Takes values in rising order and rows of weights for them, and gives a figure for each row.
Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Estimate:
    value: float
    # None with too few seeds, or if every return that was ever seen is the same.
    low: float | None = None
    high: float | None = None


def mean(scores: Scores, span: Span | None = None) -> Estimate:
    """Returns the mean over seeds. `span` holds the returns that one more seed could have."""
    sample = np.sort(np.array(scores, float))
    value = float(sample.mean())
    if len(sample) < LEAST_SEEDS:
        return Estimate(value)
    if _shares_an_end(sample, span):
        return _estimate(value, _with_one_more_seed([sample], [span], _weighted_mean))
    margin = _students_factor(len(sample) - 1) * sample.std(ddof=1) / math.sqrt(len(sample))
    return _estimate(value, (value - margin, value + margin))


def interquartile_mean(tasks: Sequence[Scores], spans: Sequence[Span | None] | None = None) -> Estimate:
    """Returns the mean of the middle half of all runs. The tasks are taken as given, and only seeds vary."""
    samples = [np.sort(np.array(each, float)) for each in tasks]
    value = float(stats.trim_mean(np.concatenate(samples), TRIMMED))
    if min(map(len, samples)) < LEAST_SEEDS:
        return Estimate(value)
    spans = spans or [None] * len(samples)
    if not any(map(_shares_an_end, samples, spans)):
        margin = _trimmed_margin(samples)
        return _estimate(value, (value - margin, value + margin))
    low, high = _with_one_more_seed(samples, spans, _weighted_interquartile_mean)
    if math.isclose(low, high):  # The middle half is all one score. The mean's interval shows the rest.
        low, high = _with_one_more_seed(samples, spans, _weighted_mean)
    return _estimate(value, (low, high))


def probability_of_beating(ours: Sequence[Scores], theirs: Sequence[Scores]) -> Estimate:
    """Returns the probability that a run of ours beats one of theirs, on a task that is drawn at random.

    A tie counts half. However the scores are spread, the estimate varies no more than a share of as many
    trials as the smaller side has seeds. So the interval is Wilson's, for that many trials.
    """
    pairs = list(zip(ours, theirs, strict=True))
    value = float(np.mean([np.heaviside(np.subtract.outer(*pair), 0.5).mean() for pair in pairs]))
    seeds = [min(map(len, pair)) for pair in pairs]
    if min(seeds) < LEAST_SEEDS:
        return Estimate(value)
    trials = len(seeds) ** 2 / sum(1 / count for count in seeds)
    half_a_step = 0.5 / sum(len(first) * len(second) for first, second in pairs)  # between possible values
    low, _ = _wilsons_interval(max(0.0, value - half_a_step), trials)
    _, high = _wilsons_interval(min(1.0, value + half_a_step), trials)
    return _estimate(value, (max(0.0, low), min(1.0, high)))


def _estimate(value: float, interval: Interval) -> Estimate:
    low, high = interval
    if math.isclose(low, high, rel_tol=1e-12):
        return Estimate(value)
    return Estimate(value, float(min(low, value)), float(max(high, value)))


def _shares_an_end(sample: np.ndarray, span: Span | None) -> bool:
    """Says whether several of these scores, which are in rising order, are the lowest or the highest."""
    if sample[0] == sample[1] or sample[-1] == sample[-2]:
        return True
    if span is None:
        return False
    lowest, highest = span
    return bool(sample[-2] >= highest - NEAR_THE_TOP * (highest - lowest))


def _students_factor(degrees_of_freedom: float) -> float:
    return float(special.stdtrit(degrees_of_freedom, 1 - TAIL))


def _trimmed_margin(samples: list[np.ndarray]) -> float:
    """Returns half the width of Yuen's interval, with the variance taken within each task."""
    every = np.sort(np.concatenate(samples))
    dropped = int(TRIMMED * len(every))
    kept = len(every) - 2 * dropped
    winsorized = [np.clip(sample, every[dropped], every[-1 - dropped]) for sample in samples]
    variances = np.array([len(each) * each.var(ddof=1) for each in winsorized])
    if not variances.any():
        return 0.0
    # Welch's degrees of freedom, of which only the runs that are kept can give any.
    welch = variances.sum() ** 2 / np.sum(variances**2 / [len(each) - 1 for each in samples])
    return _students_factor(min(welch, kept - 1)) * math.sqrt(variances.sum() / (kept * (kept - 1)))


def _with_one_more_seed(
    samples: list[np.ndarray], spans: Sequence[Span | None], statistic: Statistic
) -> Interval:
    """Reweights each task's seeds at random, beside one more at an end of its span.

    Several tasks share that one seed. It is seeded, so the same scores give the same table.
    """
    rng = np.random.default_rng(0)
    parts = []
    for sample in samples:
        shares = rng.gamma([*np.ones(len(sample)), 1 / len(samples)], size=(DRAWS, len(sample) + 1))
        parts.append(len(sample) * shares / shares.sum(axis=1, keepdims=True))
    weights = np.concatenate(parts, axis=1) / sum(map(len, samples))

    def figures(end: Callable[[Sequence[float]], float]) -> np.ndarray:
        tasks = zip(samples, spans, strict=True)
        values = np.concatenate([[*sample, end([*sample, *(span or ())])] for sample, span in tasks])
        order = np.argsort(values, kind="stable")
        return statistic(values[order], weights[:, order])

    return float(np.quantile(figures(min), TAIL)), float(np.quantile(figures(max), 1 - TAIL))


def _weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return values[0] + weights @ (values - values[0])  # so that equal values give just that value


def _weighted_interquartile_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    up_to = np.clip(weights.cumsum(axis=1), TRIMMED, 1 - TRIMMED)
    in_the_middle = np.diff(up_to, axis=1, prepend=TRIMMED)
    return _weighted_mean(values, in_the_middle / (1 - 2 * TRIMMED))


def _wilsons_interval(share: float, trials: float) -> Interval:
    z = float(special.ndtri(1 - TAIL))
    centre = share + z**2 / (2 * trials)
    margin = z * math.sqrt(share * (1 - share) / trials + z**2 / (4 * trials**2))
    scale = 1 + z**2 / trials
    return (centre - margin) / scale, (centre + margin) / scale
