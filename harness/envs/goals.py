"""Asks a goal env what it would have paid for a goal that it was not given."""

from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from harness.envs.spec import Spec
from harness.envs.wrapping.layers import copies_in, layers_of, method_of
from harness.errors import CannotMakeEnv, EnvFault, Refused

ACHIEVED = "observation['achieved_goal']"
DESIRED = "observation['desired_goal']"

Judgement = tuple[np.ndarray, np.ndarray | None]  # rewards, and terminations if the env names them


def require_goal_parts(spec: Spec) -> None:
    achieved = spec.observation.get(ACHIEVED)
    desired = spec.observation.get(DESIRED)
    if not (achieved and desired and achieved.shape == desired.shape):
        raise Refused(
            "Hindsight needs a Dict observation with achieved_goal and desired_goal, as arrays of one shape. "
            f"This env gives {', '.join(spec.observation):.300}."
        )


def judge(env: Any, achieved: np.ndarray, desired: np.ndarray, *, through_wrappers: bool) -> Judgement:
    """Returns the env's reward for each pair of goals, and its terminations if it can compute them."""
    outer_layers = layers_of(env) if copies_in(env) else []
    if hasattr(env, "num_envs"):
        env = getattr(env.unwrapped, "envs", [env])[0]  # as in SyncVectorEnv
    compute_reward = method_of(env, "compute_reward")
    if not compute_reward:
        raise CannotMakeEnv(
            "Hindsight needs the env's compute_reward(achieved_goal, desired_goal, info), and it has none."
        )
    rewards = _for_each(compute_reward, achieved, desired)
    if through_wrappers:
        rewards = _as_wrappers_give(rewards, [*outer_layers, *layers_of(env)])
    rewards = rewards.astype(np.float32)
    if not np.isfinite(rewards).all():
        raise EnvFault(f"The env's compute_reward() gave {rewards[~np.isfinite(rewards)][0]}. Fix the env.")
    terminated = None
    with suppress(NotImplementedError):
        compute_terminated = method_of(env, "compute_terminated")
        if compute_terminated:
            terminated = _for_each(compute_terminated, achieved, desired).astype(bool)
    return rewards, terminated


def _as_wrappers_give(rewards: np.ndarray, layers: list[Any]) -> np.ndarray:
    """Passes rewards through each RewardWrapper above the layer that computed them, innermost first."""
    from gymnasium import RewardWrapper
    from gymnasium.vector import VectorRewardWrapper

    above = list(takewhile(lambda layer: not hasattr(layer, "compute_reward"), layers))
    for layer in reversed(above):
        if isinstance(layer, RewardWrapper):
            rewards = np.array([layer.reward(reward) for reward in rewards.tolist()], float)
        elif isinstance(layer, VectorRewardWrapper):
            batch_count = (len(rewards) + layer.num_envs - 1) // layer.num_envs
            batches = np.resize(rewards, (batch_count, layer.num_envs))
            rewards = np.concatenate([layer.rewards(batch) for batch in batches])[: len(rewards)]
    return rewards


def _for_each(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Returns the method's value for each pair of goals: in one call if it takes a batch, or one by one."""
    count = len(achieved)
    # With a batch of one of these sizes, a result for the numbers of one goal could pass for the batch's.
    ambiguous_sizes = (1, achieved[0].size, *achieved.shape[1:])
    size = count
    while size in ambiguous_sizes:
        size += 1
    with suppress(Exception):
        rows = np.arange(size) % count
        found = np.asarray(method(achieved[rows], desired[rows], np.array([{} for _ in rows])), float)
        if found.size == size:
            return found.ravel()[:count]
    try:
        found = np.array([method(*pair, {}) for pair in zip(achieved, desired, strict=True)], float)
    except KeyError as error:
        raise EnvFault(
            f"The env's {method.__name__}() needs {error}. A relabelled step has an empty `info`, so put "
            "that into the goals."
        ) from error
    if found.size != count:
        raise EnvFault(
            f"The env's {method.__name__}() must give one number for a pair of goals, and gave "
            f"{found[0]!s:.80}."
        )
    return found.ravel()
