import pytest
from ray.rllib.algorithms.ppo import PPOConfig

from harness.agents.stock import apply_settings
from harness.config.compose import compose
from harness.errors import Refused


def applied(*overrides):
    apply_settings(config := PPOConfig(), compose(["agent=rllib", *overrides]).agent)
    return config


def test_settings_reach_rllib():
    config = applied("agent.lr=0.25", "agent.config.lambda_=0.5", "agent.config.model_config.use_lstm=true")
    assert (config.lr, config.lambda_, config.model_config["use_lstm"]) == (0.25, 0.5, True)


@pytest.mark.parametrize(
    ("key", "message"), [("clip_parm", "Did you mean clip_param"), ("num_env_runners", "train.runners")]
)
def test_a_typo_or_a_setting_that_the_plan_owns_is_refused(key, message):
    with pytest.raises(Refused, match=message):
        applied(f"agent.config.{key}=1")
