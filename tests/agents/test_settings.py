"""Each setting does what its name says. test_compiled.py holds the two paths together under them."""

import csv
import re

import numpy as np
import pytest
import torch

from harness.agents.noise import Noise
from harness.config import checking, effects, peer_names, schema
from harness.config.compose import compose
from harness.errors import Refused
from tests.agents.batches import random_batch
from tests.inprocess import Trainer

PPO = ["agent=ppo", "env=pendulum", "agent.rollout_steps=64", "agent.batch_size=16", "train.steps=128"]
SAC = ["agent=sac", "env=pendulum", "agent.hidden=[8]", "agent.learning_starts=20", "train.steps=60"]


def column(trainer, name):
    return [float(row[name]) for row in csv.DictReader(trainer.folder.metrics.open()) if row[name]]


def updates(trainer):
    return next(iter(trainer.parts.agent.optimizers.values())).updates


@pytest.mark.parametrize(
    ("every", "at_once", "envs", "count"), [(1, 3, 1, 123), (16, 8, 1, 16), (2, 2, 4, 44)]
)
def test_updates_come_in_bursts(tmp_path, every, at_once, envs, count):
    settings = f"agent.update_every_steps={every}", f"agent.updates_at_once={at_once}", f"train.envs={envs}"
    assert updates(Trainer(tmp_path, *SAC, *settings).train()) == count


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_a_fixed_temperature_stays(tmp_path, compiled):
    fixed = "agent.learn_alpha=false", "agent.initial_alpha=0.25", f"agent.compiled={compiled}"
    assert column(Trainer(tmp_path, *SAC, *fixed, "agent.lr=0.1").train(), "alpha") == [0.25]


@pytest.mark.parametrize("overlap", ["true", "false"])
def test_a_kl_target_ends_each_rollouts_updates(tmp_path, overlap):
    common = (
        *PPO,
        "agent.lr=0.01",
        "agent.normalize_observations=false",
        f"train.overlap={overlap}",
        "train.steps=640",
    )
    free, held = (
        Trainer(tmp_path / each, *common, f"agent.target_kl={each}").train() for each in ("null", "0.002")
    )
    assert 18 <= updates(held) < updates(free) / 2


def test_the_clip_follows_its_schedule(tmp_path):
    trainer = Trainer(tmp_path, *PPO, "agent.clip=[[64,10],[128,0]]", "train.log_every_steps=64").train()
    first, second = column(trainer, "clip_fraction")
    assert first == 0
    assert second > 0.9


def test_a_value_that_has_passed_its_clip_gets_no_gradient(tmp_path):
    agent = Trainer(tmp_path, *PPO, "agent.value_clip=0.5").parts.agent
    batch = random_batch(agent) | {"value_targets": torch.full((16,), 9.0)}
    moved = []
    for old in (-5.0, 5.0):  # It has moved towards its target, and then away from it.
        before = agent.module.vf.state_dict()["net.mlp.0.bias"].clone()
        agent.fit(batch | {"values": torch.full((16,), old)}, 0)
        moved.append(bool(before != agent.module.vf.state_dict()["net.mlp.0.bias"]))
    assert moved == [False, True]


@pytest.mark.parametrize(
    ("how", "each", "whole"), [("minibatch", True, True), ("rollout", False, True), ("none", False, False)]
)
def test_advantages_are_normalized_as_asked(tmp_path, how, each, whole):
    trainer = Trainer(tmp_path, *PPO, f"agent.normalize_advantages={how}")
    seen = []
    trainer.parts.agent.fit = lambda batch, _: seen.append(batch["advantages"]) or {}
    trainer.train()
    are_standard = [
        np.allclose([np.mean(some), np.std(some)], [0, 1], atol=1e-4) for some in (seen[0], seen[:4])
    ]
    assert are_standard == [each, whole]


def test_first_weights_deviation_and_epsilon(tmp_path):
    settings = "agent.orthogonal_init=true", "agent.initial_log_std=-2", "agent.adam_eps=1e-3"
    agent = Trainer(tmp_path, *PPO, *settings).parts.agent
    weights = agent.weights()
    gains = {"encoder.actor_encoder.net.mlp.2": 2**0.5, "pi.net.mlp.0": 0.01, "vf.net.mlp.0": 1}
    for name, gain in gains.items():
        unit = weights[f"{name}.weight"] / gain
        np.testing.assert_allclose(unit @ unit.T, np.eye(len(unit)), atol=1e-5)
        assert not weights[f"{name}.bias"].any()
    assert weights["pi.log_std"].tolist() == [-2]
    assert agent.optimizers["all"].eps == 1e-3


def test_correlated_noise_keeps_its_spread():
    rng = np.random.default_rng(0)
    noise = Noise(rng, 0.8)
    for draw, deviation in (
        (lambda: noise.normal((500, 1)), 1),
        (lambda: noise.held(rng.random((500, 1))), 12**-0.5),
    ):
        draws = np.array([draw() for _ in range(60)])
        correlation = np.corrcoef(draws[1:].ravel(), draws[:-1].ravel())[0, 1]
        assert correlation == pytest.approx(0.8, abs=0.03)
        assert draws.std() / deviation == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("agent", "env"),
    [("dqn", "cartpole"), ("ppo", "cartpole"), ("ppo", "pendulum"), ("sac", "pendulum"), ("td3", "pendulum")],
)
def test_every_agent_explores_smoothly_when_asked(tmp_path, agent, env):
    later = [] if agent == "ppo" else ["agent.learning_starts=100", "agent.update_every_steps=1000"]
    trainer = Trainer(
        tmp_path, f"agent={agent}", f"env={env}", "agent.noise_correlation=0.9", "train.steps=300", *later
    )
    actions = trainer.train().parts.replay.latest(300).actions.ravel()
    assert all(np.corrcoef(some[1:], some[:-1])[0, 1] > 0.6 for some in (actions[:100], actions[100:]))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("agent.learning_rate=1", "Use agent.lr."),
        ("learning_rate=1", "Use agent.lr."),
        ("agent.gradient_steps=1", "Use agent.updates_at_once."),
        ("agent=ppo agent.gradient_steps=1", "Only agent=dqn, sac, td3, td7 has one like it."),
        ("agent=ppo agent.n_steps=1", "Use agent.rollout_steps"),
        ("agent=sac agent.ent_coef=1", "Use agent.initial_alpha, with agent.learn_alpha=false"),
        ("agent=ppo agent.ent_coef=1", "Use agent.entropy_coeff."),
        ("agent=ppo agent.policy_kwargs.net_arch=[1]", "Use agent.hidden"),
        ("agent.target_kl=1", "agent=dqn has no setting agent.target_kl. It is for agent=ppo."),
        ("agent.buffer_size=1", "Use replay.capacity."),
        ("agent=rllib agent.learning_starts=1", "go under agent.config"),
        ("agent=ppo agent.recurrent_size=8", "would do nothing, since agent.recurrent is not set"),
        ("agent=ppo agent.recurrent=gru agent.sequence_steps=128", "no longer than agent.batch_size=64"),
        ("agent=ppo agent.epochs=1 agent.batch_size=1024 agent.target_kl=0.1", "only one update"),
        ("agent=sac agent.learn_alpha=false agent.target_entropy=1", "since agent.learn_alpha is false"),
        ("agent.hindsight_share=0.5", "since agent.hindsight is not set"),
        ("agent.hindsight=final train.overlap=true", "takes no train.overlap"),
        ("agent=ppo env=cartpole agent.initial_log_std=-1", "since no action is continuous"),
        (
            "agent=custom agent.target=harness.agents:Ppo agent.settings.n_epochs=1",
            "Use agent.settings.epochs.",
        ),
        ("agent=custom agent.target=harness.agents:Ppo agent.settings.sequence_steps=2", "would do nothing"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_with_ours(tmp_path, typed, words):
    with pytest.raises(Refused, match=re.escape(words)):
        Trainer(tmp_path, "env=cartpole", *typed.split())


def test_a_key_that_does_nothing_in_this_env_only_gets_a_warning():
    settings = compose(["agent=sac", "agent.conv_hidden=8", "agent.hidden=[8]"]).agent
    assert list(effects.warnings(settings, has_images=False, has_vectors=True)) == [
        "agent.conv_hidden does nothing, since the env has no pictures.",
    ]


def test_every_answer_to_a_peers_name_is_a_key():
    named = {key for text in peer_names.ANSWERS for key in re.findall(r"\b[a-z]+\.[a-z_]+", text)}
    assert named - set(checking.known_keys(schema.Config)) == set()
