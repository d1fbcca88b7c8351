"""Envs of the `gym` package."""

import gym
import gymnasium
import numpy as np
from shapes import Sign


class Four(gym.Env):
    observation_space = gym.spaces.Dict(place=gym.spaces.Box(0, 1, (1,)))
    action_space = gym.spaces.Discrete(2)

    def reset(self):
        return {"place": np.float32([self.np_random.random()])}

    def step(self, action):
        return Four.reset(self), 1.0, False, {}


class Five(Four):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset(), {}

    def step(self, action):
        return *super().step(action)[:3], False, {}


class Halfway(Sign):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)


gym.register("Four-v0", Four, max_episode_steps=7)
gymnasium.register("Five-v0", Five, max_episode_steps=7)
