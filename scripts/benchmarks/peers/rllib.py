"""Stock RLlib: `Algorithm.train()`, with its runner and learner in the one process."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from harness.config.schema import Config, EnvConfig
from harness.envs.making import make
from harness.util import closed_ray


def train(config: Config) -> Iterator[int]:
    """Yields the steps taken, after each iteration."""
    with tempfile.TemporaryDirectory(prefix="peer-") as scratch:
        closed_ray.start(Path(scratch), os.cpu_count() or 1, gpus=config.budget.gpus)
        algorithm = settings(config).build_algo()
        while True:
            yield int(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"])


def settings(config: Config) -> Any:
    from ray.rllib.algorithms import DQNConfig, PPOConfig, SACConfig
    from ray.tune.registry import register_env

    agent = config.plain()["agent"]
    env = config.env
    register_env("peer", lambda _: _make_env(env))
    model = {
        "fcnet_hiddens": agent["hidden"],
        "fcnet_activation": agent["activation"],
        "head_fcnet_hiddens": [],
    }
    if "size" in env.kwargs:
        model |= {"conv_filters": [[*layer, "valid"] for layer in agent["conv"]]}
        model |= {"head_fcnet_hiddens": [agent["conv_hidden"]]}
    rllib = {"dqn": DQNConfig, "ppo": PPOConfig, "sac": SACConfig}[agent["name"]]()
    rllib.environment("peer").env_runners(num_env_runners=0).rl_module(model_config=model)
    rllib.learners(num_learners=0, num_gpus_per_learner=config.budget.gpus)
    rllib.reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
    if agent["name"] == "ppo":
        return rllib.training(
            train_batch_size_per_learner=agent["rollout_steps"],
            minibatch_size=agent["batch_size"],
            num_epochs=agent["epochs"],
            use_kl_loss=False,
        )
    if agent["name"] == "dqn":
        rllib.training(double_q=False, dueling=False, epsilon=agent["epsilon"], lr=agent["lr"])
        rllib.training(target_network_update_freq=agent["target_every_steps"])
    return rllib.env_runners(rollout_fragment_length=agent["update_every_steps"]).training(
        train_batch_size_per_learner=agent["batch_size"],
        num_steps_sampled_before_learning_starts=agent["learning_starts"],
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": config.capacity},
    )


def _make_env(config: EnvConfig) -> Any:
    """Returns the env, with its pictures as floats, which RLlib's CNN takes."""
    env = make(config)
    if env.observation_space.dtype != np.uint8:
        return env
    space = gymnasium.spaces.Box(0, 1, env.observation_space.shape)
    return gymnasium.wrappers.TransformObservation(env, lambda frame: frame / np.float32(255), space)
