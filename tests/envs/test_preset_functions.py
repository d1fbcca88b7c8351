"""State in the globals of a function that one of our simulators' envs calls."""

import pytest

from tests.restarts import restarted
from tests.support import ENVS

PPO = ["agent=ppo", "agent.hidden=[8]", "eval.every_steps=0", f"env.code={ENVS}"]
TASKS = {
    "fmu": ["env=fmu", "env.kwargs.episode_seconds=100"],
    "sumo": ["env=sumo", "env.kwargs.episode_seconds=250", "train.envs=2", "env.isolate=true"],
}


@pytest.mark.parametrize("task", TASKS)
def test_a_restart_that_loses_a_rewards_global_says_so(tmp_path, task):
    overrides = [*PPO, *TASKS[task], "env.kwargs.reward=kept_rewards:counting"]
    (inexact,) = restarted(tmp_path, overrides, 240).sent("inexact")
    assert "kept_rewards.calls" in inexact["reason"]


@pytest.mark.parametrize("name", ["with_attribute.calls", "with_default.seen", "with_closure.count"])
def test_a_restart_that_loses_what_a_function_itself_keeps_says_so(tmp_path, name):
    overrides = [*PPO, *TASKS["fmu"], f"env.kwargs.reward=kept_rewards:{name.partition('.')[0]}"]
    (inexact,) = restarted(tmp_path, overrides, 240).sent("inexact")
    assert f"kept_rewards.{name}" in inexact["reason"]


def test_a_reward_that_keeps_nothing_stays_exact(tmp_path):
    overrides = [*PPO, *TASKS["fmu"], "env.kwargs.reward=kept_rewards:plain"]
    assert restarted(tmp_path, overrides, 200).sent("inexact") == []
