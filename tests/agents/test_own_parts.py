"""A user's own RLModule or Learner is obeyed, and saved whole."""

import shutil

import numpy as np
import pytest
import torch

from harness.agents import exports
from harness.config import model_keys, schema
from harness.config.compose import amend, compose
from harness.envs.spec import Interface
from harness.errors import Refused
from harness.rl import agent as agents
from harness.rl.portable import Portable
from harness.storage import policies
from tests.inprocess import Trainer
from tests.support import QUICK

DQN = [*QUICK, "env=cartpole"]
PPO = ["agent=ppo", "agent.rollout_steps=50", "agent.epochs=2", "agent.hidden=[8]"]


def test_a_policy_holds_every_trained_layer_and_no_target_network_whatever_their_names(tmp_path):
    trainer = Trainer(tmp_path, *DQN, "agent.module=own_parts:Aiming", "train.steps=120").train()
    layers = {name.partition(".")[0] for name in policies.latest(trainer.folder).weights}
    assert layers == {"encoder", "af", "vf", "target_position", "normalizer"}


@pytest.mark.parametrize(("agent_name", "transform"), [("ppo", np.array), ("sac", np.tanh)])
def test_an_agent_acts_from_its_modules_own_distribution(tmp_path, agent_name, transform):
    overrides = [f"agent={agent_name}", "env=pendulum", f"agent.module=own_parts:Offset{agent_name.title()}"]
    trainer = Trainer(tmp_path, *overrides, "agent.hidden=[8]")
    agent = trainer.parts.agent
    seen = {"observation": np.zeros((2000, 1, 3), np.float32)}
    for parameter in agent.module.pi.parameters():
        parameter.detach().zero_()
    drawn = agent.explore(seen, 10**6)
    expected = transform(np.random.default_rng(0).normal(2, 0.1, 2000))
    assert drawn.mean() == pytest.approx(expected.mean(), rel=0.1)
    assert drawn.std() == pytest.approx(expected.std(), rel=0.1)
    assert agent.exploit(seen) == pytest.approx(float(transform(2)))
    policy = Portable(agent, trainer.spec, Interface(**trainer.pool.description["interface"]), 1, {})
    exported = exports._traced(policy).module()(torch.zeros(5, 3)).flatten().tolist()
    assert exported == pytest.approx([min(2, 2 * transform(2))] * 5)  # Pendulum's actions run from -2 to 2.


@pytest.mark.parametrize("does", ["discrete", "multi_discrete", "box"])
def test_a_module_with_the_usual_distribution_draws_as_the_default_one(tmp_path, does):
    env = ["env=gym", "env.id=shapes:Spaced", f"env.kwargs.does={does}", "train.envs=50"]
    trainer = Trainer(tmp_path, *PPO, *env)
    own = agents.make(trainer.config.but(agent={"module": "own_parts:PlainPpo"}), trainer.spec)
    seen = {"observation": np.zeros((50, 1, 2), np.float32)}
    np.testing.assert_allclose(own.explore(seen, 0), trainer.parts.agent.explore(seen, 0), atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        [*PPO, "env=cartpole", "agent.learner=own_parts:Fading"],
        [*PPO, "env=pendulum", "agent.module=own_parts:OffsetPpo"],
        [*DQN, "agent.module=own_parts:Changing"],
        [*DQN, "agent.module=own_classes:Noisy"],
    ],
    ids=lambda overrides: overrides[-1].rpartition(":")[2],
)
def test_own_parts_resume_exactly(tmp_path, overrides):
    overrides = [*overrides, "checkpoint.every_steps=130", "train.steps=160"]
    unbroken = Trainer(tmp_path, *overrides).train().result
    shutil.rmtree(tmp_path / "ckpt/160")
    assert Trainer(tmp_path, *overrides).train().result == unbroken


def test_a_learners_attributes_come_back_beside_a_lock_and_an_expanded_tensor(tmp_path):
    overrides = [*DQN, "agent.learner=own_parts:Cluttered", "train.steps=120"]
    first = Trainer(tmp_path, *overrides).train()
    first.run.reload()
    second = Trainer(tmp_path, *overrides).train()
    before, after = (each.parts.agent.loss.learner for each in (first, second))
    assert after.calls == 6
    assert after.late["stream"].random() == before.late["stream"].random()
    (lost,) = second.sent("inexact")
    assert lost["reason"].startswith("agent.learner.latest cannot be restored")


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (["agent=ppo", "agent.model.use_lstm=true"], "agent=rllib with agent.config.model_config.use_lstm"),
        (["agent.model.head_fcnet_hidens=[4]"], "Did you mean head_fcnet_hiddens"),
        (["agent.model.double_q=false"], "Use agent.double"),
        (["agent=td3", "agent.model.vf_share_layers=true"], "Your own agent.module may read any key"),
        (["agent.learner=own_parts:Drawing", "agent.model.use_lstm=true"], "agent=rllib"),
        (["agent=custom", "agent.target=harness.agents:Ppo", "agent.settings.model.x=1"], "settings.model.x"),
    ],
)
def test_a_model_key_that_would_be_ignored_is_refused(tmp_path, overrides, remedy):
    with pytest.raises(Refused, match=remedy):
        Trainer(tmp_path, "env=cartpole", *overrides)


def test_own_classes_and_stored_runs_may_have_any_model_key():
    for own in ("agent.module=mine:Module", "agent.learner=mine:Learner"):
        assert compose([own, "agent.model.mine=1"]).agent.model == {"mine": 1}
    stored = schema.validate(compose([]).but(agent={"model": {"use_lstm": True}}).plain())
    assert amend(stored, ["train.steps=5"]).agent.model == {"use_lstm": True}


@pytest.mark.slow
def test_every_model_key_that_is_taken_changes_the_networks_or_their_training(tmp_path):
    common = {"head_fcnet_hiddens": [4], "fcnet_hiddens": [4], "conv_filters": [[3, 8, 8]], "conv_hidden": 16}
    common |= {f"head_fcnet_{of}_initializer": "normal_" for of in ("kernel", "bias")}
    changes = {key: [5] for key in ("fcnet_hiddens", "head_fcnet_hiddens")}
    changes |= dict.fromkeys(("fcnet_activation", "head_fcnet_activation"), "silu")
    changes |= dict.fromkeys(("dueling", "vf_share_layers", "free_log_std"), False)
    changes |= dict.fromkeys(("target_noise", "target_noise_clip", "log_std_clip_param"), 1e-9)
    changes |= {"conv_filters": [[2, 8, 8]], "conv_hidden": 5, "head_fcnet_use_layernorm": True}
    changes |= {key: {"std": 2} if "kwargs" in key else "uniform_" for key in model_keys.INITIALIZERS}
    for name, keys in model_keys.OBEYED.items():
        does = "discrete" if name == "dqn" else "box"
        env = [
            "env=gym",
            "env.id=shapes:Spaced",
            "train.steps=4",
            f"env.kwargs={{sees: nested, does: {does}}}",
        ]
        trainer = Trainer(tmp_path / name, f"agent={name}", *env, "agent.batch_size=4").train()
        base = {key: value for key, value in common.items() if key in keys}
        results = []
        for model in (base, *(base | {key: changes[key]} for key in keys)):
            agent = agents.make(trainer.config.but(agent={"model": model, "rollout_steps": 8}), trainer.spec)
            results.append(list(agent.rehearse(trainer.parts.replay)))
        assert [key for key, result in zip(keys, results[1:], strict=True) if result == results[0]] == []
