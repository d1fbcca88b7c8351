"""Stable-Baselines3 on the job: its model, buffer, normalizer and callbacks outlive every restart.

    model = PPO("MlpPolicy", VecNormalize(sb3.envs()), seed=job.current().seed)
    sb3.learn(model)

With `envs()` a resumed run is exact. Envs of the script's own begin new episodes at a restart.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from harness import job
from harness.errors import Refused
from harness.sb3.calls import calls_of
from harness.sb3.vec_env import RunEnvs

__all__ = ["envs", "learn"]

Number = int | float | np.integer | np.floating


def envs() -> VecEnv:
    """Returns the run's envs, from `env.*` and `train.envs`, as Stable-Baselines3 takes them."""
    return RunEnvs(job.current())


def learn(model: Any, total_timesteps: Any = None, callback: Any = None, **options: Any) -> Any:
    """Trains `model` as `model.learn` does, and returns it. `callback` and `options` go to that method.

    Without `total_timesteps` it trains until the run has train.steps. It may be called several times, and
    train.steps is the most that all calls take together.
    """
    if not isinstance(model, BaseAlgorithm) or model.get_env() is None:
        raise Refused("sb3.learn() takes a Stable-Baselines3 model that has an env. Give it sb3.envs().")
    is_callback = callable(total_timesteps) or isinstance(total_timesteps, BaseCallback | list)
    if is_callback and callback is None:  # sb3.learn(model, callback)
        callback = total_timesteps
        total_timesteps = None
    if total_timesteps is not None and not (isinstance(total_timesteps, Number) and total_timesteps >= 0):
        raise Refused(f"total_timesteps is {total_timesteps!r:.80}, and must be a number of steps.")
    steps = None if total_timesteps is None else int(total_timesteps)
    calls_of(job.current()).learn(model, steps, _as_callbacks(callback), options)
    return model


def _as_callbacks(given: Any) -> list[BaseCallback]:
    if given is None:
        return []
    listed = given if isinstance(given, list) else [given]
    return [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in listed]
