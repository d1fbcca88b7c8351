import shutil

import numpy as np
import pytest
import stable_baselines3 as baselines
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from harness import job, sb3
from harness.storage.checkpoints import Checkpoints
from tests.inprocess import Start

SMALL = {"seed": 0, "learning_rate": lambda left: 0.001 + 0.01 * left}
OFF = {"learning_starts": 120, "batch_size": 8, "buffer_size": 200, **SMALL}
MODELS = {
    "ppo": (
        ["env=cartpole"],
        lambda envs: baselines.PPO(
            "MlpPolicy",
            VecFrameStack(envs, 2),
            n_steps=16,
            batch_size=16,
            **SMALL,
            policy_kwargs={"net_arch": [8]},
        ),
    ),
    "ppo with state-dependent noise": (
        ["env=pendulum"],
        lambda envs: baselines.PPO(
            "MlpPolicy", envs, n_steps=16, batch_size=32, n_epochs=1, use_sde=True, **SMALL
        ),
    ),
    "sac with state-dependent noise": (
        ["env=pendulum"],
        lambda envs: baselines.SAC(
            "MlpPolicy", envs, use_sde=True, train_freq=4, **OFF, policy_kwargs={"net_arch": [8]}
        ),
    ),
    "dqn": (
        ["env=cartpole"],
        lambda envs: baselines.DQN(
            "MlpPolicy", envs, target_update_interval=70, **OFF, policy_kwargs={"net_arch": [8]}
        ),
    ),
    "sac": (
        ["env=pendulum"],
        lambda envs: baselines.SAC("MlpPolicy", envs, **OFF, policy_kwargs={"net_arch": [8]}),
    ),
    "td3": (
        ["env=pendulum"],
        lambda envs: baselines.TD3(
            "MlpPolicy",
            envs,
            action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)),
            **OFF,
            policy_kwargs={"net_arch": [8]},
        ),
    ),
}


def train(monkeypatch, path, env, make, envs=sb3.envs):
    script = ["agent=script", "agent.path=x.py", "train.envs=2", "train.log_every_steps=100"]
    start = Start(path, *script, *env, "train.steps=320", "checkpoint.every_steps=80", "checkpoint.keep=9")
    monkeypatch.setattr(job, "current", lambda: start.run)
    start.model = sb3.learn(make(VecNormalize(envs())))
    start.run.close()
    return start


def roll_back(start, step):
    checkpoints = Checkpoints(start.folder)
    for saved_step in checkpoints.steps():
        if saved_step > step:
            shutil.rmtree(checkpoints.path(saved_step))


@pytest.mark.parametrize("name", MODELS)
def test_on_the_runs_envs_a_restart_changes_nothing(tmp_path, monkeypatch, name):
    start = train(monkeypatch, tmp_path, *MODELS[name])
    expected = start.result
    for step in (260, 100):
        roll_back(start, step)
        start = train(monkeypatch, tmp_path, *MODELS[name])
        assert 0 < start.sent("restored")[0]["step"] <= step
        assert start.result == expected


def test_on_its_own_envs_it_keeps_the_buffer_and_the_normalizer_and_says_that_it_is_not_exact(
    tmp_path, monkeypatch
):
    parts = [], MODELS["dqn"][1], lambda: make_vec_env("CartPole-v1", 2)
    first = train(monkeypatch, tmp_path, *parts)
    roll_back(first, 240)
    again = train(monkeypatch, tmp_path, *parts)
    old_rows = slice(60, None)  # They are not yet written over.
    np.testing.assert_equal(
        again.model.replay_buffer.observations[old_rows], first.model.replay_buffer.observations[old_rows]
    )
    assert again.model.num_timesteps == 320
    assert again.model.get_env().obs_rms.count > 320
    assert "the script's own" in again.run.inexact_reasons[0]
    assert len(again.folder.episodes.read_text().splitlines()) > 5
