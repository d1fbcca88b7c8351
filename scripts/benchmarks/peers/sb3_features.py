"""Stable-Baselines3 with the config's feature: masks or a memory from sb3-contrib, hindsight, or a sidecar.

An env in a process of its own stands for a sidecar.
"""

import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any

import sb3_contrib
import stable_baselines3
import torch

from benchmarks.peers import baselines
from harness.config.schema import Config


def train(config: Config) -> Iterator[int]:
    if config.env.code:
        sys.path.append(str(config.env.code))
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    with closing(baselines.make_envs(config, isolated=config.env.sidecar)) as envs:
        library = _library(config)
        yield from baselines.learn(
            baselines.make_model(library, config, envs, optimizer_kwargs={"fused": True})
        )


def _library(config: Config) -> Any:
    """Returns what has the config's agent under its usual name."""
    agent = config.plain()["agent"]
    if agent.get("recurrent"):
        return SimpleNamespace(PPO=partial(_recurrent, agent["recurrent_size"]))
    if agent.get("hindsight"):
        return SimpleNamespace(DQN=_with_hindsight)
    if config.env.action_mask:
        return SimpleNamespace(PPO=sb3_contrib.MaskablePPO)
    return stable_baselines3


def _recurrent(size: int, _: str, envs: Any, policy_kwargs: dict[str, Any], **settings: Any) -> Any:
    policy_kwargs = policy_kwargs | {"lstm_hidden_size": size}
    return sb3_contrib.RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=policy_kwargs, **settings)


def _with_hindsight(_: str, envs: Any, **settings: Any) -> Any:
    buffer = stable_baselines3.HerReplayBuffer
    return stable_baselines3.DQN("MultiInputPolicy", envs, replay_buffer_class=buffer, **settings)
