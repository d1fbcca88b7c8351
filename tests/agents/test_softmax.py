"""DQN with a temperature draws each action with the probability that its Q-value gives it."""

import csv

import numpy as np
import pytest
import torch

from harness.config.compose import compose
from harness.errors import Refused
from tests.inprocess import Trainer

DQN = ["agent=dqn", "agent.hidden=[8]", "agent.learning_starts=0", "agent.normalize_observations=false"]


@pytest.mark.parametrize("compiled", ["true", "false"])
@pytest.mark.parametrize(("step", "temperature"), [(0, 2.0), (100, 0.5)])
def test_actions_follow_the_softmax_of_the_q_values(tmp_path, compiled, step, temperature):
    overrides = [*DQN, "env=gym", "env.id=Acrobot-v1", "agent.temperature=[[0,2],[100,0.5]]"]
    trainer = Trainer(tmp_path, *overrides, "train.steps=1", f"agent.compiled={compiled}").train()
    agent = trainer.parts.agent
    list(agent.module.af.parameters())[-1].data.copy_(torch.tensor([0.0, 1.0, -1.0]))
    seen = trainer.parts.replay.latest(1).observations
    q_values = agent.module.compute_q_values({"obs": agent.features(seen)})["qf_preds"]
    expected = torch.softmax(q_values[0] / temperature, 0).numpy(force=True)
    drawn = np.concatenate([agent.explore(seen, step) for _ in range(3000)])
    np.testing.assert_allclose(np.bincount(drawn, minlength=3) / len(drawn), expected, atol=0.03)


@pytest.mark.parametrize("does", ["one", "several"])
def test_no_forbidden_action_is_drawn_and_the_temperature_is_logged(tmp_path, does):
    """The env raises on one."""
    strict = ["env=gym", "env.id=games:Strict", f"env.kwargs.does={does}", "env.action_mask=true"]
    trainer = Trainer(tmp_path, *DQN, *strict, "agent.temperature=50", "train.envs=3", "train.steps=150")
    (row,) = csv.DictReader(trainer.train().folder.metrics.open())
    assert float(row["temperature"]) == 50


def test_epsilon_is_refused_beside_a_temperature():
    with pytest.raises(Refused, match=r"agent\.epsilon=0\.1 would do nothing, since agent\.temperature"):
        compose(["agent.temperature=1", "agent.epsilon=0.1"])
