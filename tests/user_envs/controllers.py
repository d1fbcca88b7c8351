"""Envs whose every value is known beforehand, and controllers for them."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

LENGTH = 7


class Heater(gymnasium.Env):
    """Shows its step and its last action. An episode is truncated, unless an action over 29 terminates it."""

    observation_space = spaces.Box(np.float32([0, -np.inf]), np.float32([LENGTH, np.inf]))
    action_space = spaces.Box(10, 30, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        power = float(action[0])
        seen = np.float32([self.time, power])
        return seen, -power, power > 29, self.time == LENGTH, {"power": power}


class Panel(gymnasium.Env):
    """Has a picture, a Tuple, choices that do not start at 0, and a mask."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (40, 40, 3), np.uint8),
        dials=spaces.Tuple([spaces.Discrete(9, start=5), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.seen(), {}

    def step(self, action):
        self.time += 1
        return self.seen(), float(action), self.time == LENGTH, False, {}

    def action_masks(self):
        return np.arange(3) != self.time % 3

    def seen(self):
        camera = self.np_random.integers(0, 256, (40, 40, 3), np.uint8)
        return {"camera": camera, "dials": (5 + self.time, np.int8([1, self.time % 2]))}


class Camera(gymnasium.Env):
    """Has large pictures, which the networks take little time over."""

    observation_space = spaces.Box(0, 255, (256, 256, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros((256, 256, 3), np.uint8), {}

    def step(self, action):
        return np.zeros((256, 256, 3), np.uint8), 0.0, True, False, {}


def ramp(observation):
    return 10 + 2.5 * observation[0]


def last_allowed(observation, action_mask):
    assert 5 <= observation["dials"][0] < 5 + LENGTH
    return np.flatnonzero(action_mask)[-1] - 1


def to_the_right(observation):
    return 1


def lowest(observation):
    return -1


def unseeded(observation):
    return 10 + int.from_bytes(os.urandom(2)) / 4096


def too_hot(observation):
    return [45]


def not_a_number(observation):
    return float("nan")


def two_numbers(observation):
    return [20, 20]


class Integrator:
    """Plays as `ramp` does, if it has seen just the steps of its own episode."""

    def __init__(self):
        self.power = 7.5

    def __call__(self, observation):
        self.power += 2.5
        return self.power


class Watchful(Integrator):
    """Fails unless it has seen each step of its episode, and the env has taken its last action."""

    def __call__(self, observation):
        time, power = observation
        assert self.power == 7.5 + 2.5 * time
        assert not time or power == self.power
        return super().__call__(observation)


class Learner:
    """Remembers something of its earlier episodes."""

    def __init__(self, gain=0.25):
        self.gain = gain
        self.episodes = 0
        self.errors = []

    def reset(self):
        self.episodes += 1
        self.errors = []

    def __call__(self, observation):
        self.errors.append(1 + np.random.random())
        return 10 + self.gain * (sum(self.errors) + self.episodes)


tuned = Learner(0.5)
calls = {"count": 0}


def counting(observation):
    calls["count"] += 1
    return 10 + calls["count"] % 13
