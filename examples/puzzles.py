"""Two small envs: one that needs masks and memory at once, and one that needs hindsight."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Doors(gymnasium.Env[np.ndarray, int]):
    """The first room shows one of four signs, and the last pays 1 for the door with that sign.

    In each room before it, two of the eight doors are open. Only the mask says which, and a closed one ends
    the episode. So it takes the mask to get there, and memory to do better than 0.25.
    """

    SIGNS = 4
    DOORS = 8

    def __init__(self, rooms: int = 6) -> None:
        self.rooms = rooms
        self.observation_space = spaces.Box(0, 1, (self.SIGNS + 1,))
        self.action_space = spaces.Discrete(self.DOORS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.room = 0
        self.sign = int(self.np_random.integers(self.SIGNS))
        return self.enter(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_last = self.room == self.rooms - 1
        is_open = bool(self.open[action])
        self.room += 1
        return self.enter(), float(is_last and action == self.sign), is_last or not is_open, False, {}

    def action_masks(self) -> np.ndarray:
        return self.open

    def enter(self) -> np.ndarray:
        is_last = self.room == self.rooms - 1
        if is_last:
            self.open = np.arange(self.DOORS) < self.SIGNS
        else:
            self.open = self.np_random.permutation(self.DOORS) < 2
        seen = np.zeros(self.SIGNS + 1, np.float32)
        seen[self.sign] = self.room == 0
        seen[-1] = is_last
        return seen


class BitFlip(gymnasium.Env[dict[str, np.ndarray], int]):
    """Flip one bit a step until all match the goal, in no more steps than there are bits. Success pays 1."""

    def __init__(self, bits: int = 10) -> None:
        self.bits = bits
        row = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        self.state = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        self.goal = self.state
        while np.array_equal(self.goal, self.state):
            self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        return {"achieved_goal": self.state, "desired_goal": self.goal}, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        self.state = self.state ^ (np.arange(self.bits) == action)
        reward = float(self.compute_reward(self.state, self.goal, {}))
        seen = {"achieved_goal": self.state, "desired_goal": self.goal}
        return seen, reward, reward == 1, self.steps == self.bits, {}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1)

    compute_terminated = compute_reward
