"""Entries in RL Zoo's form, beside what Stable-Baselines3 itself makes of the same settings."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from harness.config.values import value_at
from harness.errors import Refused
from tests import inprocess

MANY = """
default: {policy: MlpPolicy, n_timesteps: 1e5}
atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: !!float 2e6
Pendulum-v1: &usual
  n_timesteps: !!float 3e4
  policy: MlpPolicy
  n_envs: 3
  n_steps: 100
  learning_rate: lin_2e-3
  normalize: "{'norm_reward': False}"
  policy_kwargs: "dict(log_std_init=-1.5, activation_fn=nn.ELU,
                       net_arch=dict(pi=[32], vf=[48, 16]))"
Hopper-v3:
  <<: *usual
  use_sde: true
  sde_sample_freq: 5
  callback: [mine.Plot]
"""


def entry(env, **settings):
    return yaml.safe_dump({env: {"policy": "MlpPolicy", "n_timesteps": 240, **settings}})


def trained(done, folder, monkeypatch):
    monkeypatch.setattr(inprocess, "compose", lambda _: done.config)
    return inprocess.Trainer(folder / "run").train().parts.agent


def shapes(*networks):
    return sorted(tuple(each.shape) for network in networks for each in network.parameters())


def test_an_entry_is_read_with_its_anchors_schedules_and_texts(imported):
    done = imported("ppo.yml", MANY, entry="pendulum-v1")
    assert done.done.path.name == "ppo_pendulum_v1.yaml"
    assert done.config.train.steps == 30_000
    assert done.agent.lr == [(0, 0.002), (30_000, 0)]
    assert done.agent.rollout_steps == 300
    assert done.agent.hidden == [32]
    assert done.agent.critic_hidden == [48, 16]
    assert done.agent.activation == "elu"
    assert done.agent.initial_log_std == -1.5
    assert done.agent.normalize_observations
    assert not done.agent.normalize_rewards
    assert not done.done.without_equal


def test_what_has_no_equal_is_all_reported_and_not_mistranslated(imported):
    done = imported("ppo.yml", MANY, entry="Hopper-v3")
    lacking = {"entry", "use_sde", "sde_sample_freq", "policy_kwargs.log_std_init", "callback"}
    assert done.keys("without_equal") == lacking
    assert done.agent.initial_log_std == 0
    assert done.config.env.id == "Hopper-v4"
    assert any(each.startswith("mujoco==") for each in done.config.env.pip)


def test_a_schedule_ends_with_the_commands_steps(imported):
    done = imported("ppo.yml", MANY, "train.steps=1e3", entry="Pendulum-v1")
    assert done.agent.lr == [(0, 0.002), (1000, 0)]


def test_a_game_gets_the_atari_entry_without_sticky_actions(imported):
    done = imported("dqn.yml", MANY, entry="BreakoutNoFrameskip-v4")
    assert done.config.env.id == "ale_py:ALE/Breakout-v5"
    assert done.config.env.kwargs == {"frameskip": 1, "repeat_action_probability": 0}
    assert done.config.env.is_preset
    assert done.agent.conv_hidden == 512


def test_the_default_entry_needs_an_env(imported):
    done = imported("sac.yml", MANY, entry="default")
    assert done.done.missing == ["env.id"]
    with pytest.raises(Refused, match=r"env\.id needs a value"):
        _ = done.config
    assert imported("td3.yml", MANY, "env=pendulum", entry="default").config.env.id == "Pendulum-v1"


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("ppo.yml", {}, "has 4 entries. Choose one with --entry: default, atari, Pendulum-v1"),
        ("ppo.yml", {"entry": "Pendulum-v0"}, "has no entry Pendulum-v0"),
        ("mine.yml", {"entry": "default"}, "does not say which algorithm"),
        ("tqc.yml", {"entry": "default"}, "Nothing here matches the algorithm tqc"),
    ],
)
def test_an_unclear_choice_is_refused(imported, name, options, words):
    with pytest.raises(Refused, match=words):
        imported(name, MANY, **options)


def test_all_bad_values_are_listed(imported):
    with pytest.raises(Refused, match="This config has 3 problems"):
        imported("dqn.yml", entry("CartPole-v1", n_envs=0, train_freq="often", learning_rate="cos_1"))


@pytest.mark.parametrize(("train_freq", "gradient_steps"), [(4, 2), (5, -1)])
def test_dqn_updates_as_often_as_theirs(imported, tmp_path, monkeypatch, train_freq, gradient_steps):
    settings = {"train_freq": train_freq, "gradient_steps": gradient_steps, "target_update_interval": 50}
    settings |= {"exploration_fraction": 0.5, "learning_starts": 70, "buffer_size": 500}
    theirs = sb3.DQN("MlpPolicy", make_vec_env("CartPole-v1", 3), **settings)
    copies = []
    monkeypatch.setattr(sb3.dqn.dqn, "polyak_update", lambda *_: copies.append(theirs.num_timesteps))
    theirs.learn(240)

    ours = trained(imported("dqn.yml", entry("CartPole-v1", n_envs=3, **settings)), tmp_path, monkeypatch)
    assert ours.optimizers["q"].updates == theirs._n_updates
    assert ours.settings.target_every_steps == copies[0]
    assert value_at(ours.settings.epsilon, 60) == pytest.approx(theirs.exploration_schedule(0.75))
    assert ours.settings.lr == theirs.learning_rate
    assert ours.settings.batch_size == theirs.batch_size
    assert ours.settings.grad_clip == theirs.max_grad_norm
    assert shapes(ours.module.encoder, ours.module.af) == shapes(theirs.q_net)


def test_ppo_has_their_defaults_networks_and_updates(imported, tmp_path, monkeypatch):
    settings = {"n_steps": 60, "batch_size": 40}
    arch = {"net_arch": {"pi": [8], "vf": [16, 4]}}
    theirs = sb3.PPO("MlpPolicy", make_vec_env("Pendulum-v1", 2), policy_kwargs=arch, **settings).learn(240)
    text = entry("Pendulum-v1", n_envs=2, policy_kwargs=str(arch), **settings)
    ours = trained(imported("ppo.yml", text), tmp_path, monkeypatch)

    optimizer = theirs.policy.optimizer
    assert ours.optimizers["all"].updates == optimizer.state[theirs.policy.log_std]["step"]
    assert ours.settings.adam_eps == optimizer.defaults["eps"]
    assert ours.settings.clip == theirs.clip_range(1)
    assert shapes(ours.module) == shapes(theirs.policy)
    names = {"lr": "learning_rate", "gae_lambda": "gae_lambda", "value_coeff": "vf_coef"}
    names |= {"grad_clip": "max_grad_norm", "entropy_coeff": "ent_coef", "gamma": "gamma"}
    for own, other in names.items():
        assert getattr(ours.settings, own) == getattr(theirs, other), own


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_actor_critics_have_their_defaults(imported, name):
    theirs = getattr(sb3, name.upper())("MlpPolicy", "Pendulum-v1", buffer_size=10)
    ours = imported(f"{name}.yml", entry("Pendulum-v1")).agent
    assert ours.hidden == theirs.policy.net_arch
    assert ours.lr == theirs.learning_rate
    assert ours.adam_eps == theirs.actor.optimizer.defaults["eps"]
    assert ours.grad_clip is None
    for key in ("tau", "gamma", "batch_size", "learning_starts"):
        assert getattr(ours, key) == getattr(theirs, key), key
    if name == "sac":
        assert ours.initial_alpha == torch.exp(theirs.log_ent_coef).item()
    else:
        assert ours.exploration_noise == 0


def test_ornstein_uhlenbeck_noise_keeps_its_deviation_and_correlation(imported):
    ours = imported("td3.yml", entry("Pendulum-v1", noise_type="ornstein-uhlenbeck", noise_std=0.5)).agent
    np.random.seed(0)
    theirs = OrnsteinUhlenbeckActionNoise(np.zeros(2000), np.full(2000, 0.5))
    *_, before, last = (theirs() for _ in range(2000))
    assert ours.exploration_noise == pytest.approx(last.std(), rel=0.05)
    assert ours.noise_correlation == pytest.approx(np.corrcoef(before, last)[0, 1], abs=3e-4)


def test_hindsight_and_a_fixed_temperature_are_translated(imported):
    her = {"replay_buffer_class": "HerReplayBuffer", "replay_buffer_kwargs": "dict(n_sampled_goal=3)"}
    ours = imported("sac.yml", entry("games:Walk", ent_coef=0.05, **her)).agent
    assert ours.hindsight == "future"
    assert ours.hindsight_share == 0.75
    assert ours.initial_alpha == 0.05
    assert not ours.learn_alpha


def test_a_runs_saved_config_is_read(imported, tmp_path):
    (tmp_path / "dqn/Acrobot-v1_1/Acrobot-v1").mkdir(parents=True)
    text = "!!python/object/apply:collections.OrderedDict\n- - [n_timesteps, 500.0]\n  - [gamma, 0.9]\n"
    done = imported("dqn/Acrobot-v1_1/Acrobot-v1/config.yml", text)
    assert done.config.env.id == "Acrobot-v1"
    assert done.agent.name == "dqn"
    assert done.agent.gamma == 0.9
