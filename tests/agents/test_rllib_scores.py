"""The scores and the masks of agent=rllib, with RLlib's own runner and no cluster."""

import pytest

from harness.agents.rllib import algorithm
from harness.errors import Refused
from tests.agents.test_rllib_envs import maker_of


def score_of_pair(tmp_path, *overrides):
    wrapped = ["env.id=own_classes:Pair", "env.wrappers=[rllib_parts.doubled]"]
    env = maker_of(tmp_path, *wrapped, *overrides)(None)
    env.reset()
    for _ in range(7):
        env.step({"left": 0, "right": 0})
    return env.ask_monitor("score")


def test_several_agents_score_the_envs_own_rewards(tmp_path):
    assert score_of_pair(tmp_path) == 14


def test_the_wrapped_rewards_are_the_score_if_the_user_says_so(tmp_path):
    assert score_of_pair(tmp_path, "env.score=wrapped") == 28


@pytest.mark.parametrize("name", ["score_envs:Masked", "Taxi-v3", "pettingzoo.classic.tictactoe_v3"])
def test_a_mask_that_rllib_would_ignore_is_refused(tmp_path, name):
    with pytest.raises(Refused, match=r"env\.action_mask=false"):
        algorithm._require_no_ignored_mask(maker_of(tmp_path, f"env.id={name}")(None))


def test_own_networks_may_read_a_mask_from_the_observation(tmp_path):
    env = maker_of(tmp_path, "env.id=pettingzoo.classic.tictactoe_v3", has_own_networks=True)(None)
    env.reset()
    assert not env.ignores_mask
