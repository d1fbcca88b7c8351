"""Sees what the raw env gives and takes under its wrappers, so that an export can be checked against it."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from harness.envs.wrapping import wrappers
from harness.envs.wrapping.conversions import Path, part_at
from harness.util.trees import State


class Watch:
    """Records what passes under an env's wrappers.

    It changes the env for good: its normalizers learn no more, and its actions never stick.
    """

    def __init__(self, env: Any) -> None:
        *self._wrapping, raw = wrappers.layers(env)
        self._is_vector = isinstance(raw, VectorEnv)
        self._raw_reset = raw.reset
        self._raw_step = raw.step
        raw.reset = self._reset
        raw.step = self._step
        self._observation: Any = None
        self._actions: list[Any] = []

    def take(self, observation_paths: list[Path], action_paths: list[Path]) -> State:
        """Gives these arrays of the latest observation, and of each action since the last call."""
        actions = [self._arrays(action, action_paths) for action in self._actions]
        self._actions = []
        if self._observation is None:
            return {"observation": None, "actions": actions}
        return {"observation": self._arrays(self._observation, observation_paths), "actions": actions}

    def _reset(self, **arguments: Any) -> Any:
        for layer in self._wrapping:
            if hasattr(layer, "obs_rms"):
                layer.update_running_mean = False
            if isinstance(layer, gymnasium.wrappers.StickyAction):
                layer.repeat_action_probability = 0
        result = self._raw_reset(**arguments)
        self._observation = copy.deepcopy(result[0])
        return result

    def _step(self, action: Any) -> Any:
        self._actions.append(copy.deepcopy(action))
        result = self._raw_step(action)
        self._observation = copy.deepcopy(result[0])
        return result

    def _arrays(self, tree: Any, paths: list[Path]) -> list[np.ndarray]:
        arrays = [np.asarray(part_at(tree, path)) for path in paths]
        return [array[0, ...] for array in arrays] if self._is_vector else arrays
