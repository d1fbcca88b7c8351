"""What Stable-Baselines3 and SBX share: their envs, the names of their settings, and their loop."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from harness.config.schema import Config, EnvConfig
from harness.envs.making import make

ROUND_STEPS = 100
IMAGE_ROUND_STEPS = 16


def make_envs(config: Config, *, isolated: bool = False) -> Any:
    """Returns their vector env, with no Monitor, which would cost them time."""
    makers = [partial(_make_env, config.env)] * config.train.total_envs
    envs = SubprocVecEnv(makers, "fork") if isolated else DummyVecEnv(makers)
    return VecFrameStack(envs, config.env.frame_stack) if config.env.frame_stack > 1 else envs


def has_images(envs: Any) -> bool:
    return len(envs.observation_space.shape or ()) == 3


def make_model(library: Any, config: Config, envs: Any, **policy: Any) -> Any:
    """Returns that library's agent, with the config's settings. Their CNN is the Nature one."""
    agent = config.plain()["agent"]
    count = envs.num_envs
    settings = {"learning_rate": agent["lr"], "batch_size": agent["batch_size"], "gamma": agent["gamma"]}
    if agent["name"] == "ppo":
        settings |= {"n_steps": agent["rollout_steps"] // count, "n_epochs": agent["epochs"]}
        settings |= {"clip_range": agent["clip"], "ent_coef": agent["entropy_coeff"]}
    else:
        every = agent["update_every_steps"]  # They count a step of all envs as one.
        settings |= {"train_freq": max(1, every // count), "gradient_steps": max(1, count // every)}
        settings |= {"buffer_size": config.capacity, "learning_starts": agent["learning_starts"]}
    if agent["name"] == "dqn":
        settings |= dict.fromkeys(("exploration_initial_eps", "exploration_final_eps"), agent["epsilon"])
        settings["target_update_interval"] = agent["target_every_steps"]
    if agent["name"] == "td3":
        settings["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, agent["exploration_noise"]))
    model = getattr(library, agent["name"].upper())(
        "CnnPolicy" if has_images(envs) else "MlpPolicy",
        envs,
        policy_kwargs=policy if has_images(envs) else {"net_arch": agent["hidden"], **policy},
        device="cuda" if config.budget.gpus else "cpu",
        seed=0,
        **settings,
    )
    model.set_logger(Logger(None, []))
    return model


def learn(model: Any) -> Iterator[int]:
    steps = IMAGE_ROUND_STEPS if has_images(model.env) else ROUND_STEPS
    while True:
        yield model.learn(steps, reset_num_timesteps=False, log_interval=None).num_timesteps


def _make_env(config: EnvConfig) -> Any:
    """Returns one env. A grey frame gets a channel, first, so that they need not transpose it."""
    env = make(config.model_copy(update={"vector": False}))  # They take no Gymnasium VectorEnv.
    shape = env.observation_space.shape or ()
    return gymnasium.wrappers.ReshapeObservation(env, (1, *shape)) if len(shape) == 2 else env
