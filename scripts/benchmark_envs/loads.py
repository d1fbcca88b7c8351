"""Envs that are nothing but a load on the replay store."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Load(gymnasium.Env[np.ndarray, Any]):
    """Random pictures of `size` pixels a side, which no codec can shrink, or else 128 random floats."""

    def __init__(self, size: int | None = None) -> None:
        self._size = size
        if size:
            self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)
            self.action_space = spaces.Discrete(29)
        else:
            self.observation_space = spaces.Box(0, 1, (128,))
            self.action_space = spaces.Box(-1, 1, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rng = self.np_random
        size = self._size
        seen: np.ndarray
        if size:
            seen = rng.integers(256, size=(size, size, 3), dtype=np.uint8)
        else:
            seen = rng.random(128, np.float32)
        return seen, rng.random(), False, False, {}


for name in ("Noise-v0", "Wide-v0"):
    gymnasium.register(name, f"{__name__}:Load", max_episode_steps=200)
