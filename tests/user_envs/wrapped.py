"""Envs under wrappers, for the tests of exports."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from score_envs import Offset, Sign

from harness import rl

SEES = {
    "vector": spaces.Box(np.float32([-3, 0, 90]), np.float32([5, 1, 110])),
    "doubles": spaces.Box(1e6, 1e6 + 1, (3,), np.float64),
    "picture": spaces.Box(0, 255, (42, 50, 3), np.uint8),
    "choice": spaces.Discrete(5, start=-2),
    "nested": spaces.Dict(
        place=spaces.Box(-2, 2, (2, 2)),
        gear=spaces.Discrete(3, start=1),
        lamps=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
    ),
    "with_text": spaces.Dict(mission=spaces.Text(5), place=spaces.Box(-2, 2, (2,)), gear=spaces.Discrete(3)),
}


class Random(gym.Env):
    """Shows random observations for 12 steps, and takes two numbers."""

    def __init__(self, sees="vector"):
        self.observation_space = SEES[sees]
        self.action_space = spaces.Box(np.float32([-2, 10]), np.float32([1, 30]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.left = 12
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        return self.observation_space.sample(), float(action[0]), self.left == 0, False, {}


class RandomVector(gym.vector.SyncVectorEnv):
    def __init__(self, num_envs, sees="vector"):
        super().__init__([lambda: Random(sees)] * num_envs)


def vector_of_wrapped(num_envs):
    return gym.vector.SyncVectorEnv([lambda: wrappers.RescaleObservation(Random(), -1, 1)] * num_envs)


def normalized_offset():
    return wrappers.NormalizeObservation(Offset())


def with_lambda():
    return wrappers.TransformObservation(Sign(), lambda observation: -observation, None)


class Mirror(gym.ObservationWrapper):
    def observation(self, observation):
        return -observation


class MirrorInStep(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return -observation, *rest


class Contrary(gym.Wrapper):
    def step(self, action):
        return self.env.step(1 - action)


class Twice(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[2] else self.env.step(action)


class Bonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


class Licensed(Offset):
    """It can be made only while a file exists."""

    def __init__(self, licence):
        Path(licence).read_bytes()


class LicensedSign(Sign):
    __init__ = Licensed.__init__


class Alternating(rl.Agent):
    """Its greedy() counts its calls, which a traced graph cannot."""

    def __init__(self, setup):
        super().__init__(setup)
        self.calls = 0

    def greedy(self, inputs):
        self.calls += 1
        return (inputs[:, 0] * 0).long() + self.calls % 2

    def explore(self, observations, step):
        return np.zeros(self.envs, int)

    def learn(self, replay, steps):
        yield {}
