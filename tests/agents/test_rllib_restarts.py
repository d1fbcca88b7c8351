"""What a restart of agent=rllib keeps. One program trains and restarts every case, on one Ray."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.agents.rllib_restarts import CASES


@pytest.fixture(scope="module")
def seen():
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.agents.rllib_restarts", folder]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
        return json.loads(Path(folder, "seen.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_restart_finds_all_as_it_was(seen, case):
    assert seen[case]["after"] == seen[case]["before"]


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("dqn", "target updated at"),
        ("sac", "log alpha"),
        ("ppo", "kl"),
        ("ppo", "entropy"),
        ("ppo", "lr"),
        ("own", "scheduler steps"),
        ("own", "counts"),
    ],
)
def test_what_is_kept_had_moved_and_goes_on_moving(seen, case, name):
    assert seen[case]["after"][name] != seen[case]["fresh"][name]
    assert seen[case]["later"][name] != seen[case]["after"][name]


@pytest.mark.parametrize("case", ["dqn", "sac", "pair"])
def test_the_buffer_goes_on_filling(seen, case):
    assert seen[case]["after"]["buffer size"] >= 48
    assert seen[case]["later"]["buffer size"] >= seen[case]["after"]["buffer size"] + 24


@pytest.mark.parametrize("case", ["dqn", "sac", "pair", "ppo"])
def test_nothing_of_rllibs_own_is_lost(seen, case):
    assert seen[case]["reasons"] == []


def test_an_attribute_that_cannot_be_saved_is_named(seen):
    (reason,) = seen["own"]["reasons"]
    assert "stream" in reason


def test_a_checkpoint_with_only_rllibs_archive_goes_on(seen):
    saved_step, reached_step = seen["older"]
    assert reached_step > saved_step > 0


def test_episodes_have_the_envs_own_return(seen):
    assert seen["scores"]["episodes"] == [[10, 10]] * 5 + [[-10, 10]] * 3


def test_rllibs_own_evaluation_has_the_own_score_of_the_level_reached(seen):
    assert seen["scores"]["eval_return"] == -10


def test_a_restart_keeps_the_envs_lasting_state(seen):
    assert seen["scores"]["episodes after a restart"] == [[-10, 10]] * 8


def test_a_checkpoint_plays_the_level_reached_for_its_own_rewards(seen):
    assert seen["scores"]["played"] == [[-1] * 10, True]
    assert seen["scores"]["cut"] == [[-1] * 3, False]
    assert seen["scores"]["played by a new env"] == [[1] * 10, True]


def test_several_agents_play_for_the_sum_of_their_rewards(seen):
    assert seen["pair"]["played"] == [[2] * 7, True]
