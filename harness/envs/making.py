"""Makes the env that a config names, with its wrappers."""

import importlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from harness.config.schema import EnvConfig
from harness.envs.code import find
from harness.errors import CannotMakeEnv


def make(config: EnvConfig) -> gymnasium.Env[Any, Any]:
    """`env.id` is a registered id, or `module:Name` for a class or function that needs no registering."""
    env = construct(config, lambda: _construct(config.id, dict(config.kwargs)))
    if not isinstance(env, gymnasium.Env):
        kind = f"{type(env).__module__}.{type(env).__name__}"
        remedy = " Set env.vector=true." * isinstance(env, gymnasium.vector.VectorEnv)
        raise CannotMakeEnv(
            f"{config.id} gives a {kind}. An env must be a subclass of gymnasium.Env.{remedy}"
        )
    if not hasattr(env, "possible_agents") and not (
        hasattr(env, "action_space") and hasattr(env, "observation_space")
    ):
        raise CannotMakeEnv(f"{config.id} must set observation_space and action_space when it is made.")
    return wrapped(env, config.wrappers)


def construct(config: EnvConfig, constructor: Callable[[], Any]) -> Any:
    try:
        return _construct_seeded(constructor)
    except (gymnasium.error.Error, ImportError, SyntaxError, TypeError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error
        problem = str(cause).partition(" was raised from the environment creator")[0].rstrip(". ")
        raise CannotMakeEnv(f"Cannot make the env {config.id}: {problem}.{_advice(config, error)}") from error


def wrapped(env: Any, wrappers: Sequence[dict[str, Any]], advice: str = "") -> Any:
    for wrapper in wrappers:
        arguments = dict(wrapper)
        name = str(arguments.pop("_target_"))
        try:
            env = find("env.wrappers", name)(env, **arguments)
        except (AssertionError, gymnasium.error.Error, TypeError, ValueError) as error:
            raise CannotMakeEnv(f"The wrapper {name} does not fit the env: {error}{advice}") from error
    return env


def factory_of(name: str) -> Callable[..., Any] | None:
    """None for a registered id."""
    module, _, attribute = name.rpartition(":")
    found = getattr(importlib.import_module(module), attribute, None) if module else None
    return found if callable(found) else None


def _construct_seeded(constructor: Callable[[], Any]) -> Any:
    """What a constructor draws from an unseeded NumPy generator, as FrozenLake does for a random map, comes
    from the run's seed. A generator that the env keeps gets fresh entropy, or all copies would draw alike."""
    source, given = random.Random(hash(random.getstate()[1])), set()

    def seeded_bits(count: int) -> int:
        given.add(bits := source.getrandbits(count))
        return bits

    entropy: Any = np.random.bit_generator
    unseeded, entropy.randbits = entropy.randbits, seeded_bits
    try:
        env = constructor()
    finally:
        entropy.randbits = unseeded
    for kept in getattr(getattr(env, "unwrapped", None), "__dict__", {}).values():
        bits = kept.bit_generator if isinstance(kept, np.random.Generator) else None
        if bits and any(getattr(bits.seed_seq, "entropy", None) is each for each in given):
            bits.state = type(bits)().state
    return env


def _construct(name: str, arguments: dict[str, Any]) -> Any:
    if factory := factory_of(name):
        limit = arguments.pop("max_episode_steps", None)
        env = factory(**arguments)
        return gymnasium.wrappers.TimeLimit(env, limit) if limit else env
    return gymnasium.make(name, **{"disable_env_checker": True, **arguments})


def _advice(config: EnvConfig, error: Exception) -> str:
    advice = ""
    if isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
        advice += " In Docker, list the packages that it needs in env.pip. Without Docker, install them."
    if isinstance(error, ImportError | gymnasium.error.NameNotFound) and not config.code and not config.pip:
        advice += (
            " For your own env, set env.code=DIR and env.id=module:Name-v0, or from Python give its class."
        )
    if config.vector and not advice:
        advice = (
            " With env.vector=true, env.id must be registered with a vector_entry_point, or be a VectorEnv "
            "class that takes num_envs. It is given env.kwargs."
        )
    return advice
