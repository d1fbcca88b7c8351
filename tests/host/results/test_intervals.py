"""In seeded simulations, each interval covers the true value as often as it claims."""

import numpy as np
import pytest
from scipy import stats

from harness.host.results import curves, estimates

TRIALS = 1000
TOP = 500.0
SPAN = (9.0, 500.0)
FAILED_MEAN = 110.0


def solved_or_not(rng, share, seeds):
    """As on CartPole: a seed either gets the top score, or a low one."""
    return np.where(rng.random(seeds) < share, TOP, rng.uniform(20, 200, seeds))


def coverage(found, truth):
    assert all(each.high > each.low for each in found)
    return np.mean([each.low <= truth <= each.high for each in found])


def interquartile_mean_of(draw):
    return stats.trim_mean(np.concatenate(draw(400_000)), 0.25)


@pytest.mark.parametrize("seeds", [5, 10])
def test_a_means_interval_covers_normal_scores(seeds):
    rng = np.random.default_rng(seeds)
    samples = rng.normal(100, 15, (3 * TRIALS, seeds))
    found = [estimates.mean(each, (each.min(), each.max())) for each in samples]  # the narrowest span
    assert 0.93 <= coverage(found, 100) <= 0.97


@pytest.mark.parametrize("seeds", [5, 10])
@pytest.mark.parametrize("share", [0.6, 0.8, 0.95])
def test_a_means_interval_has_width_and_covers_where_most_seeds_get_the_top_score(seeds, share):
    rng = np.random.default_rng(seeds)
    found = [estimates.mean(solved_or_not(rng, share, seeds), SPAN) for _ in range(TRIALS // 3)]
    assert coverage(found, share * TOP + (1 - share) * FAILED_MEAN) >= 0.95


def test_seeds_that_all_but_reach_the_top_score_count_as_reaching_it():
    assert estimates.mean([499.5, 498, 497, 500, 495], SPAN).low < 300


def test_for_scores_of_two_values_it_is_clopper_and_pearsons():
    found = estimates.mean([1, 1, 1, 1, 0])
    exact = stats.binomtest(4, 5).proportion_ci()
    assert found.low == pytest.approx(exact.low, abs=0.015)
    assert found.high == pytest.approx(exact.high, abs=0.015)


def test_there_is_no_interval_if_no_other_return_was_ever_seen():
    assert estimates.mean([-3000.1] * 5, (-3000.1, -3000.1)).low is None


@pytest.mark.parametrize("seeds", [5, 10])
@pytest.mark.parametrize("centres", [(0, 0), (0, 1, 2), (0, 10), (0, 0.5, 1, 4, 9)])
def test_an_interquartile_means_interval_covers_normal_scores(seeds, centres):
    rng = np.random.default_rng(seeds)

    def draw(count):
        return [rng.normal(centre, 1, count) for centre in centres]

    found = [estimates.interquartile_mean(draw(seeds)) for _ in range(TRIALS)]
    assert coverage(found, interquartile_mean_of(draw)) >= 0.93


@pytest.mark.parametrize("seeds", [5, 10])
@pytest.mark.parametrize("share", [0.6, 0.8])
def test_an_interquartile_means_interval_has_width_and_covers_where_most_get_the_top_score(seeds, share):
    rng = np.random.default_rng(seeds)

    def draw(count):
        return [solved_or_not(rng, share, count) for _ in range(3)]

    found = [estimates.interquartile_mean(draw(seeds), [SPAN] * 3) for _ in range(TRIALS // 10)]
    assert coverage(found, interquartile_mean_of(draw)) >= 0.93


@pytest.mark.parametrize("seeds", [5, 10])
@pytest.mark.parametrize(("lead", "spread", "tasks"), [(0, 1, 1), (1, 1, 1), (3, 1, 1), (2, 5, 1), (1, 1, 3)])
def test_a_probabilitys_interval_covers_normal_scores(seeds, lead, spread, tasks):
    rng = np.random.default_rng(seeds)
    found = [
        estimates.probability_of_beating(
            rng.normal(lead, spread, (tasks, seeds)), rng.normal(0, 1, (tasks, seeds))
        )
        for _ in range(TRIALS)
    ]
    assert coverage(found, stats.norm.cdf(lead / np.hypot(spread, 1))) >= 0.93


def test_a_probabilitys_interval_has_width_when_all_runs_tie_or_all_win():
    tied = estimates.probability_of_beating([[TOP] * 5], [[TOP] * 5])
    assert tied.low < 0.2
    assert tied.high > 0.8
    assert 0.5 < estimates.probability_of_beating([[TOP] * 5], [[1, 2, 3, 4, 5]]).low < 0.6


@pytest.mark.parametrize("seeds", [5, 10])
def test_a_curves_band_covers_normal_scores(seeds):
    values = np.random.default_rng(seeds).normal(100, 15, (seeds, 3 * TRIALS))
    found = curves.curve([{place: (place, value) for place, value in enumerate(row)} for row in values])
    assert np.mean((found.low <= 100) & (found.high >= 100)) >= 0.93


def test_a_curves_band_has_width_where_all_seeds_have_the_top_score():
    found = curves.curve([{0: (10, TOP)}] * 5, SPAN)
    assert found.low[0] < 300
    assert found.high[0] == TOP
