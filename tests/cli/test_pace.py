"""The rate that the live view shows."""

import pytest

from harness.cli.pace import Pace


def rates(step_at, seconds):
    pace = Pace()
    return [pace.rate(tick / 2, step_at(tick / 2)) for tick in range(2 * seconds)]


def test_an_agent_that_plays_and_learns_by_turns_is_shown_at_its_mean_rate():
    found = rates(lambda now: 1000 * int(now // 34), 1500)
    assert min(found[-600:]) > 0.94 * 1000 / 34
    assert max(found[-600:]) < 1.06 * 1000 / 34


def test_a_steady_agents_change_of_pace_shows_within_half_a_minute():
    found = rates(lambda now: int(1000 * min(now, 100) + 50 * max(now - 100, 0)), 130)
    assert found[-1] == pytest.approx(50)


def test_the_time_before_a_restart_is_left_out():
    pace = Pace()
    pace.rate(0, 5000)
    pace.forget()
    assert pace.rate(10, 4000) is None
    assert pace.rate(12, 4100) == 50
