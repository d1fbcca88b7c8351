"""Reads an env and the wrappers round it as a list of layers."""

import sys
from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import SyncVectorEnv, VectorWrapper


def layers_of(env: Any) -> list[Any]:
    """Returns the wrappers from the outside in, and last the env itself."""
    layers = [env]
    while isinstance(layers[-1], Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    if "gym" in sys.modules and hasattr(layers[-1], "gym_env"):  # Shimmy holds an env of the old package.
        layers.append(layers[-1].gym_env)
        while isinstance(layers[-1], sys.modules["gym"].Wrapper):
            layers.append(layers[-1].env)
    return layers


def copies_in(env: Any) -> list[Any]:
    """Returns the envs that a SyncVectorEnv steps, and for any other env none."""
    innermost = layers_of(env)[-1]
    return innermost.envs if isinstance(innermost, SyncVectorEnv) else []


def method_of(env: Any, name: str) -> Any:
    """Returns the method of the outermost layer that has it, or None."""
    methods = (getattr(layer, name, None) for layer in layers_of(env))
    return next(filter(callable, methods), None)


def time_limit_of(env: Any) -> int | None:
    """Returns the most steps that an episode can have, if a TimeLimit says so."""
    limits = [vars(layer).get("_max_episode_steps") for layer in layers_of(env)]
    return min((limit for limit in limits if isinstance(limit, int)), default=None)
