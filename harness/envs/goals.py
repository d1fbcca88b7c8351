"""Goal envs: what an env would have paid for a goal that it was not given."""

from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from harness.envs.layers import copies_in, layers_of, method_of
from harness.envs.spec import Spec
from harness.errors import CannotMakeEnv, EnvFault, Refused

ACHIEVED, DESIRED = "observation['achieved_goal']", "observation['desired_goal']"

Judgement = tuple[np.ndarray, np.ndarray | None]  # rewards, and terminations if the env names them


def require_goal_parts(spec: Spec) -> None:
    achieved, desired = (spec.observation.get(name) for name in (ACHIEVED, DESIRED))
    if not (achieved and desired and achieved.shape == desired.shape):
        raise Refused(
            "Hindsight needs a Dict observation with achieved_goal and desired_goal, as arrays of one shape. "
            f"This env gives {', '.join(spec.observation):.300}."
        )


def judge(env: Any, achieved: np.ndarray, desired: np.ndarray, *, through_wrappers: bool) -> Judgement:
    outer_layers = layers_of(env) if copies_in(env) else []
    env = getattr(env.unwrapped, "envs", [env])[0] if hasattr(env, "num_envs") else env  # as in SyncVectorEnv
    if not (reward := method_of(env, "compute_reward")):
        raise CannotMakeEnv(
            "Hindsight needs the env's compute_reward(achieved_goal, desired_goal, info), and it has none."
        )
    rewards, terminated = _for_each(reward, achieved, desired), None
    if through_wrappers:
        rewards = _as_wrappers_give(rewards, [*outer_layers, *layers_of(env)])
    rewards = rewards.astype(np.float32)
    if not np.isfinite(rewards).all():
        raise EnvFault(f"The env's compute_reward() gave {rewards[~np.isfinite(rewards)][0]}. Mend the env.")
    with suppress(NotImplementedError):
        if ends := method_of(env, "compute_terminated"):
            terminated = _for_each(ends, achieved, desired).astype(bool)
    return rewards, terminated


def _as_wrappers_give(rewards: np.ndarray, layers: list[Any]) -> np.ndarray:
    """Passes rewards through each RewardWrapper above the layer that computed them, innermost first."""
    from gymnasium import RewardWrapper
    from gymnasium.vector import VectorRewardWrapper

    for layer in reversed(list(takewhile(lambda layer: not hasattr(layer, "compute_reward"), layers))):
        if isinstance(layer, RewardWrapper):
            rewards = np.array([layer.reward(reward) for reward in rewards.tolist()], float)
        elif isinstance(layer, VectorRewardWrapper):
            batches = np.resize(rewards, (-(-len(rewards) // layer.num_envs), layer.num_envs))
            rewards = np.concatenate([layer.rewards(batch) for batch in batches])[: len(rewards)]
    return rewards


def _for_each(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """In one call if the method takes a batch, and else goal by goal."""
    count = size = len(achieved)
    while size in (
        1,
        achieved[0].size,
        *achieved.shape[1:],
    ):  # Or one goal's numbers could pass for a batch's.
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
