"""Float pictures learn whatever bounds their space declares."""

import shutil

import numpy as np
import pytest

from harness.envs.spec import Interface, Part
from harness.rl.policy import Actor
from harness.rl.scales import Scale
from harness.storage import policies
from tests.inprocess import Trainer

SMALL = ["env=gym", "env.id=tasks:Lamp", "agent.conv=[[4,4,4]]", "agent.conv_hidden=16", "agent.lr=0.003"]
PPO = ["agent=ppo", *SMALL, "agent.rollout_steps=128", "agent.epochs=4", "agent.gamma=0", "train.envs=8"]
DQN = ["agent=dqn", *SMALL, "agent.learning_starts=20", "agent.batch_size=4"]


@pytest.mark.parametrize(("brightest", "high"), [(5000, "inf"), (1, 65535)])
def test_pictures_are_learned_and_a_loaded_policy_sees_them_alike(tmp_path, brightest, high):
    kwargs = [f"env.kwargs.brightest={brightest}", f"env.kwargs.high='{high}'"]
    trainer = Trainer(tmp_path, *PPO, *kwargs, "train.steps=768").train()
    assert trainer.parts.evaluator.play(0, 10) == (10, 10)
    interface = Interface(**trainer.pool.description["interface"])
    actor = Actor(trainer.config, trainer.spec, interface, policies.latest(trainer.folder))
    actor._module._decide = lambda inputs, *_: (inputs.flatten(1).amax(1).mul(100).round().long(), None)
    assert actor.act(np.full((16, 16, 1), brightest / 2)) == 50


@pytest.mark.parametrize(
    "agent", [PPO, ["agent=custom", "agent.target=own_agents:Reinforce"]], ids=["ppo", "custom"]
)
def test_neither_a_resume_nor_evaluation_changes_the_scale(tmp_path, agent):
    overrides = [*agent, "env=gym", "env.id=tasks:Lamp", "env.kwargs.brightest=5000", "train.steps=128"]
    overrides += ["checkpoint.every_steps=72", "eval.episodes=30"]
    evaluated = Trainer(tmp_path, *overrides, "eval.every_steps=128").train()
    shutil.rmtree(tmp_path / "ckpt/128")
    assert Trainer(tmp_path, *overrides).train().result[0] == evaluated.result[0]


def test_pictures_within_useful_bounds_keep_the_declared_scale_and_add_nothing_to_a_policy(tmp_path):
    trainer = Trainer(tmp_path, *DQN, "env.kwargs={brightest: 400, high: 1000}", "train.steps=100").train()
    assert trainer.parts.agent.features.scales["observation"].factor == 0.001
    assert [name for name in policies.latest(trainer.folder).weights if "scale" in name] == []


def test_a_dark_start_is_not_taken_for_a_dim_env():
    scale = Scale(Part(shape=(4,), dtype="float32", scaling="observed"))
    for brightness in (0, 1e-4, 1e-3, 1):
        scale.measure(np.full((8, 4), brightness))
        assert scale.factor == 1
