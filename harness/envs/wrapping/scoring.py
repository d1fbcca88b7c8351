"""Reads the env's own rewards and its own end, from under the wrappers that change them for learning."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from harness.envs.wrapping.layers import copies_in, layers_of
from harness.errors import CannotMakeEnv

# A wrapper with one of these as its `step` passes the reward on as it is.
STEPS_THAT_KEEP_REWARDS = {
    kind.step
    for kind in (
        gymnasium.Wrapper,
        gymnasium.ActionWrapper,
        gymnasium.ObservationWrapper,
        vector.VectorWrapper,
        vector.VectorActionWrapper,
        vector.VectorObservationWrapper,
        wrappers.OrderEnforcing,
        wrappers.PassiveEnvChecker,
        wrappers.TimeLimit,
    )
}


class Meter:
    """Stands in for the `step` of the innermost env, and adds up the rewards that it returns.

    It is no wrapper, so the env's layers stay as their author made them.
    """

    def __init__(self, env: Any) -> None:
        self._step: Callable[..., Any] = env.step
        self._total: Any = 0.0
        env.step = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        before = self._total  # An env whose step() calls itself has its inner rewards in the outer one.
        result = self._step(*arguments, **keywords)
        try:
            self._total = before + np.asarray(result[1], float)
        except (RuntimeError, TypeError, ValueError):  # The check of the reward names the value.
            self._total = np.nan
        return result

    def take(self) -> Any:
        """Returns the sum since the last call."""
        total = self._total
        self._total = 0.0
        return total


class MeterOfCopies:
    """Adds up the own rewards of the envs in a SyncVectorEnv, each of which has its own wrappers."""

    def __init__(self, copies: list[Any]) -> None:
        self._meters = [Meter(layers_of(env)[-1]) for env in copies]

    def take(self) -> Any:
        return np.array([np.sum(meter.take()) for meter in self._meters])


def meter_for(env: Any) -> Meter | MeterOfCopies | None:
    """Returns a meter of the env's own rewards.

    It returns None where no wrapper can change a reward, so that such an env pays nothing for it.
    """
    innermost = layers_of(env)[-1]
    if isinstance(innermost, vector.AsyncVectorEnv):
        _require_no_reward_wrapper(innermost)
    if any(map(_may_change_rewards, copies_in(env))):
        return MeterOfCopies(copies_in(env))
    return Meter(innermost) if _may_change_rewards(env) else None


class WholeGames:
    """Makes an env play on after a lost life, where a wrapper ends the episode there to help learning."""

    def __init__(self, env: Any) -> None:
        layers = layers_of(env)
        for layer in layers:
            if vars(layer).get("terminal_on_life_loss"):  # Gymnasium's AtariPreprocessing
                layer.terminal_on_life_loss = False
        # EpisodicLifeEnv, as Stable-Baselines3, CleanRL and RLlib have it
        self._life_wrappers = [layer for layer in layers if "was_real_done" in vars(layer)]

    def before_reset(self) -> None:
        for wrapper in self._life_wrappers:
            wrapper.was_real_done = True

    def is_over(self) -> bool:
        """Says whether an episode that the wrappers have terminated is over for the env too."""
        return all(wrapper.was_real_done for wrapper in self._life_wrappers)


def _may_change_rewards(env: Any) -> bool:
    return any(type(layer).step not in STEPS_THAT_KEEP_REWARDS for layer in layers_of(env)[:-1])


def _require_no_reward_wrapper(env: vector.AsyncVectorEnv) -> None:
    layers = env.call("__str__")[0]
    if "Reward" in layers:
        raise CannotMakeEnv(
            f"Each process of the AsyncVectorEnv has {layers}, and the env's own rewards cannot be read from "
            "there. Use a vector wrapper in env.wrappers, or train.runners without env.vector. If the "
            "wrapped rewards are the task, set env.score=wrapped."
        )
