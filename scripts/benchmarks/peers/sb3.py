"""Stable-Baselines3."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import stable_baselines3
from stable_baselines3.common.noise import NormalActionNoise

from harness.config.schema import Config
from harness.envs.making import make

ROUND_STEPS = 100


def train(config: Config) -> Iterator[int]:
    """Yields the steps taken, after each round of collecting and learning."""
    env, agent = make(config.env), config.plain()["agent"]
    is_image = len(env.observation_space.shape or ()) == 3
    settings: dict[str, Any] = {
        "learning_rate": agent["lr"],
        "batch_size": agent["batch_size"],
        "policy_kwargs": {} if is_image else {"net_arch": agent["hidden"]},  # Its CNN is the Nature one.
        "device": "cuda" if config.budget.gpus else "cpu",
    }
    if agent["name"] == "ppo":
        settings |= {"n_steps": agent["rollout_steps"], "n_epochs": agent["epochs"]}
    else:
        settings |= {"buffer_size": config.capacity, "train_freq": agent["update_every_steps"]}
        settings |= {"learning_starts": agent["learning_starts"]}
    if agent["name"] == "dqn":
        settings |= dict.fromkeys(("exploration_initial_eps", "exploration_final_eps"), agent["epsilon"])
        settings["target_update_interval"] = agent["target_every_steps"]
    if agent["name"] == "td3":
        settings["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, agent["exploration_noise"]))
    algorithm = getattr(stable_baselines3, agent["name"].upper())
    model = algorithm("CnnPolicy" if is_image else "MlpPolicy", env, seed=0, **settings)
    while True:
        yield model.learn(ROUND_STEPS, reset_num_timesteps=False).num_timesteps
