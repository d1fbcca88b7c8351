"""Makes the env that a config names, with its wrappers."""

import importlib
import inspect
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from harness.config import literals
from harness.config.schema import EnvConfig
from harness.envs import served
from harness.envs.code import find
from harness.envs.making import ids, old_gym
from harness.errors import CannotMakeEnv

VECTOR_REMEDY = "Set env.vector=true."
FOR_MAKE = ("max_episode_steps", "disable_env_checker")  # Gymnasium keeps these from the env.
CONTEXT_NAME = re.compile(r"(env_?)?(config|cfg|context|ctx)")


class Place(NamedTuple):
    """Which copy of the env this is, under RLlib's names. Runners count from 1."""

    worker_index: int = 0
    vector_index: int = 0
    num_workers: int = 0


FIRST = Place()


class Context(dict[str, Any]):
    """What a constructor in RLlib's style takes: env.kwargs, with the fields of a Place as attributes."""

    remote = False
    recreated_worker = False


def make(config: EnvConfig, place: Place = FIRST) -> Any:
    """Returns the env that a config names, in its wrappers.

    `env.id` is a registered id, or `module:Name` for a class or function that needs no registering. An env
    with `possible_agents` may be PettingZoo's or RLlib's. Any other is Gymnasium's.
    """
    kwargs = served.kwargs_of(config)
    env = construct(config, lambda: _construct(config.id, decoded("env.kwargs", kwargs), place))
    if not hasattr(env, "possible_agents"):
        _require_gymnasium_env(env, config.id)
        old_gym.convert_spaces(env)
    return wrapped(env, config.wrappers)


def decoded(key: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of the setting `key`, with the tuples, classes and the like that they name."""
    return {name: literals.decoded(each, partial(find, key)) for name, each in arguments.items()}


def construct(config: EnvConfig, constructor: Callable[[], Any]) -> Any:
    """Calls the env's constructor, and turns its usual errors into advice."""
    try:
        return _construct_seeded(constructor)
    except (gymnasium.error.Error, ImportError, SyntaxError, TypeError) as error:
        ids.require_current(config.id, error)
        cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error
        problem = str(cause).partition(" was raised from the environment creator")[0].rstrip(". ")
        raise CannotMakeEnv(f"Cannot make the env {config.id}: {problem}.{_advice(config, error)}") from error


def wrapped(env: Any, wrappers: Sequence[dict[str, Any]], advice: str = "") -> Any:
    for wrapper in wrappers:
        arguments = decoded("env.wrappers", wrapper)
        name = str(arguments.pop("_target_"))
        try:
            env = find("env.wrappers", name)(env, **arguments)
        except (AssertionError, gymnasium.error.Error, TypeError, ValueError) as error:
            raise CannotMakeEnv(f"The wrapper {name} does not fit the env: {error}{advice}") from error
    return env


def factory_of(name: str) -> Callable[..., Any] | None:
    """Returns the class or function that `module:Name` names, or None for a registered id."""
    module, _, attribute = name.rpartition(":")
    if not module:
        return None
    found = getattr(importlib.import_module(module), attribute, None)
    return found if callable(found) else None


def _require_gymnasium_env(env: Any, name: str) -> None:
    if not isinstance(env, gymnasium.Env):
        kind = f"{type(env).__module__}.{type(env).__name__}"
        message = f"{name} gives a {kind}. An env must be a subclass of gymnasium.Env."
        if isinstance(env, gymnasium.vector.VectorEnv):
            message += f" {VECTOR_REMEDY}"
        raise CannotMakeEnv(message)
    if not (hasattr(env, "action_space") and hasattr(env, "observation_space")):
        raise CannotMakeEnv(f"{name} must set observation_space and action_space when it is made.")


def _construct_seeded(constructor: Callable[[], Any]) -> Any:
    """Calls a constructor so that what it draws from an unseeded NumPy generator comes from the run's seed.

    FrozenLake draws a random map that way. A generator that the env keeps gets fresh entropy afterwards, or
    all copies would draw alike.
    """
    source = random.Random(hash(random.getstate()[1]))
    given = set()

    def seeded_bits(count: int) -> int:
        bits = source.getrandbits(count)
        given.add(bits)
        return bits

    entropy: Any = np.random.bit_generator
    unseeded = entropy.randbits
    entropy.randbits = seeded_bits
    try:
        env = constructor()
    finally:
        entropy.randbits = unseeded
    attributes = getattr(getattr(env, "unwrapped", None), "__dict__", {})
    for kept in attributes.values():
        if not isinstance(kept, np.random.Generator):
            continue
        bits = kept.bit_generator
        if any(getattr(bits.seed_seq, "entropy", None) is each for each in given):
            bits.state = type(bits)().state
    return env


def _construct(name: str, arguments: dict[str, Any], place: Place) -> Any:
    given_limit = {key: each for key, each in arguments.items() if key == "max_episode_steps"}
    factory = ids.pettingzoo_factory(name) or factory_of(name) or old_gym.factory_of(name)
    if factory:
        limit = arguments.pop("max_episode_steps", getattr(factory, "max_episode_steps", None))
        env = _call(factory, place, given_limit, **arguments)
        if limit and not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents"):
            raise CannotMakeEnv(f"{name} takes no max_episode_steps. Use its own limit, such as max_cycles.")
        return gymnasium.wrappers.TimeLimit(env, limit) if limit else env
    name = ids.registered_id(name)
    made: Any = name
    spec = gymnasium.registry.get(name.rpartition(":")[2])
    if spec and spec.entry_point:
        entry = spec.entry_point
        factory = entry if callable(entry) else gymnasium.envs.registration.load_env_creator(entry)
        own = {key: each for key, each in (spec.kwargs | arguments).items() if key not in FOR_MAKE}
        if old_gym.is_old(factory) or _context_name(factory, own):
            made = replace(spec, entry_point=partial(_call, factory, place, given_limit))
    return gymnasium.make(made, **{"disable_env_checker": True, **arguments})


def _call(factory: Callable[..., Any], place: Place, given_limit: dict[str, Any], /, **arguments: Any) -> Any:
    """Calls an env's constructor, with a `Context` if it takes its settings in RLlib's style."""
    name = _context_name(factory, arguments)
    if not name:
        return old_gym.adapted(factory(**arguments))
    named = inspect.signature(factory).parameters
    context = Context(given_limit | (arguments.pop(name, None) or {}))
    for key in list(arguments):
        if key not in named:
            context[key] = arguments.pop(key)
    vars(context).update(place._asdict())
    return old_gym.adapted(factory(context, **arguments))


def _context_name(factory: Callable[..., Any], arguments: dict[str, Any]) -> str | None:
    """Returns the name of a first parameter that takes all the settings as one dict, if there is one."""
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return None
    first = next(iter(signature.parameters), "")
    if not (CONTEXT_NAME.fullmatch(first) and isinstance(arguments.get(first, {}), dict)):
        return None
    try:
        signature.bind(**arguments)
    except TypeError:
        return first
    return first if first == "env_config" and first in arguments else None


def _advice(config: EnvConfig, error: Exception) -> str:
    advice = ""
    if isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
        advice += " In Docker, list the packages that it needs in env.pip. Without Docker, install them."
    if isinstance(error, ImportError | gymnasium.error.NameNotFound) and not config.code and not config.pip:
        advice += (
            " For your own env, set env.code=DIR and env.id=module:Name-v0, or from Python give its class."
        )
    if isinstance(error, TypeError) and "tuple" in str(error) and "[" in str(config.kwargs):
        advice += (
            " A list in env.kwargs stays a list. Write a tuple as (1,2), or in YAML as {_tuple_: [1, 2]}."
        )
    if isinstance(error, TypeError) and "'num_envs'" in str(error) and not config.vector:
        advice += f" Is it a vector env? {VECTOR_REMEDY}"
    if config.vector and not advice:
        advice = (
            " With env.vector=true, env.id must be registered with a vector_entry_point, or be a VectorEnv "
            "class that takes num_envs. It is given env.kwargs."
        )
    return advice
