"""CartPole with a fault that leaves its episodes as they are."""

import os
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv

LEAK_BYTES = 400 * 1024
CRASH_STEP = 1500
NAN_STEP = 1200
_steps: list[bytes] = []


class Faulty(CartPoleEnv):
    def __init__(self, fault: str) -> None:
        super().__init__()
        self._fault = fault

    def step(self, action: Any) -> Any:
        _steps.append(b"x" * LEAK_BYTES if self._fault == "leak" else b"")
        observation, *rest = super().step(action)
        if self._fault == "crash" and len(_steps) == CRASH_STEP:
            os.abort()
        if self._fault == "bad_value" and len(_steps) == NAN_STEP:
            observation[0] = np.nan
        return observation, *rest


gymnasium.register("Faulty-v0", f"{__name__}:Faulty", max_episode_steps=200)
