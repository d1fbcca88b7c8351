"""Each env is played by RLlib's own runner and default networks, which need no cluster."""

import re

import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.tune.registry import register_env

from harness.agents.rllib import algorithm
from harness.agents.rllib.envs import Maker
from harness.config.compose import compose
from harness.errors import EnvFault
from tests.agents.batches import spaced


def maker_of(tmp_path, *overrides, has_own_networks=False):
    return Maker(
        compose(["agent=rllib", "env=gym", *overrides]).env, tmp_path / "fault", has_own_networks, False
    )


def play(maker):
    register_env("tested", maker)
    rllib = PPOConfig().environment("tested")
    algorithm._suit(rllib, maker(None), {})
    runner = (MultiAgentEnvRunner if rllib.is_multi_agent else SingleAgentEnvRunner)(config=rllib)
    return runner.sample(num_episodes=1)[0], rllib


@pytest.mark.parametrize(
    "overrides",
    [
        spaced("discrete", "discrete"),
        spaced("channels_first", "multi_binary"),
        [*spaced("grey", "box"), "env.frame_stack=2"],
        spaced("nested", "multi_discrete"),
        ["env.id=styles:Lidar", "env.leave_out=mission", "env.clip_observations=9"],
        ["env.id=styles:Configured", "env.kwargs.gain=1"],
        ["env.id=styles:Keeping", "env.reset_options.level=1"],
    ],
    ids=" ".join,
)
def test_any_spaces_reach_rllibs_networks(tmp_path, overrides):
    assert len(play(maker_of(tmp_path, *overrides))[0]) >= 19


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_ends_each_episode_with_its_last_observation(tmp_path, mode):
    episode, _ = play(
        maker_of(tmp_path, "env.id=vectors:Counting", f"env.kwargs.mode={mode}", "env.vector=true")
    )
    assert episode.get_observations(-1).tolist() == [len(episode)] * 2


@pytest.mark.parametrize(
    "name", ["pettingzoo:classic/rps-v2", "pettingzoo.classic.rps_v2:env", "pettingzoo.classic.tictactoe_v3"]
)
def test_a_pettingzoo_env_is_played_from_its_id_by_one_shared_policy(tmp_path, name):
    episode, rllib = play(maker_of(tmp_path, f"env.id={name}"))
    assert len(episode.agent_ids) == 2
    assert episode.is_done
    assert set(rllib.policies) == {"shared"}
    assert maker_of(tmp_path, f"env.id={name}")(None).ignores_mask == ("tictactoe" in name)


def test_own_networks_get_the_envs_own_spaces(tmp_path):
    env = maker_of(tmp_path, "env.id=styles:Lidar", has_own_networks=True)(None)
    assert env.reset()[0]["mission"] == "go"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("shapes:FourValues", "returns four values"),
        ("shapes:Returning env.kwargs.reward=nan", "the reward is nan"),
        ("styles:Lidar env.leave_out=mission", "env.clip_observations"),
        ("styles:Lidar", "env.leave_out=[mission]"),
        ("vectors:Counting", "env.vector=true"),
        ("pettingzoo:classic/rsp-v2", "It has atari/"),
    ],
)
def test_a_fault_is_named_whatever_rllib_makes_of_it(tmp_path, name, words):
    maker = maker_of(tmp_path, *f"env.id={name}".split())
    with pytest.raises((EnvFault, RuntimeError, ValueError)):
        play(maker)
    with pytest.raises(EnvFault, match=re.escape(words)):
        maker.raise_any_fault()
