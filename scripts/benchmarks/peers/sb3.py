"""Stable-Baselines3, with fused Adam, channels last, and no checks of distributions or denormal numbers."""

from collections.abc import Iterator
from typing import Any

import stable_baselines3
import torch

from benchmarks.peers import baselines
from harness.config.schema import Config


def train(config: Config) -> Iterator[int]:
    yield from baselines.learn(make_model(config, baselines.make_envs(config), channels_last=True))


def make_model(config: Config, envs: Any, *, channels_last: bool) -> Any:
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = baselines.make_model(stable_baselines3, config, envs, optimizer_kwargs={"fused": True})
    if channels_last:
        model.policy.to(memory_format=torch.channels_last)
    return model
