"""Envs written in the many ways that people write them."""

import random
import socket
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(np.float32([0, -5]), np.float32([10, 5])),
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": spaces.Box(0, 1, ()),
    "multi_discrete": spaces.MultiDiscrete([2, 4], start=[1, 0]),
    "multi_binary": spaces.MultiBinary(3),
    "channels_first": spaces.Box(0, 255, (3, 20, 24), np.uint8),
    "grey": spaces.Box(0, 255, (20, 24), np.uint8),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
    "text": spaces.Text(5),
    "mixed": spaces.Tuple([spaces.Box(0, 50, (1,)), spaces.Dict(tool=spaces.Discrete(3, start=1))]),
    "nested": spaces.Dict(
        eye=spaces.Box(0, 255, (24, 32, 3), np.uint8),
        body=spaces.Tuple((spaces.Discrete(4), spaces.Dict(joints=spaces.Box(0, 1, (2, 2))))),
    ),
}


class Spaced(gymnasium.Env):
    def __init__(self, sees="box", does="discrete"):
        self.observation_space = SPACES[sees]
        self.action_space = SPACES[does]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 20
        return self.observe(), {}

    def observe(self):
        seen = self.observation_space.sample()
        if isinstance(seen, dict):
            seen["eye"][1:] = 0  # So that a stored run of it is small.
        return seen

    def step(self, action):
        assert self.action_space.contains(action), action
        self.left -= 1
        info = {"left": self.left, "word": "text"}
        return self.observe(), 3 * self.np_random.random(), self.left == 0, False, info


class Sign(gymnasium.Env):
    """Pays 1 for naming the sign of the observation, so 20 at best."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 20
        return self.draw(), {}

    def draw(self):
        self.shown = self.np_random.choice([-0.5, 0.5])
        return [self.shown]

    def step(self, action):
        reward = float(action == (self.shown > 0))
        self.left -= 1
        return self.draw(), reward, False, self.left == 0, {}


class Steer(Sign):
    """Pays 1 for matching the observation with a continuous action, so 20 at best."""

    action_space = spaces.Box(-2, 2, (1,))

    def step(self, action):
        reward = 1 - abs(float(action[0]) - self.shown)
        self.left -= 1
        return self.draw(), reward, self.left == 0, False, {}


class FreeSteer(Steer):
    """With no bounds, since clipping a wide Gaussian moves its best mean."""

    action_space = spaces.Box(-np.inf, np.inf, (1,))


class GlobalRandom(Sign):
    def draw(self):
        self.shown = np.random.normal() + random.gauss(0, 1)
        return [self.shown]


class Curriculum(Sign):
    level = 0

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed)

    def draw(self):
        return [super().draw()[0] / self.level]


class SavedCurriculum(Curriculum):
    def get_state(self):
        return {"level": self.level}

    def set_state(self, state):
        self.level = state["level"]


class FourValues(Sign):
    def step(self, action):
        return self.draw(), 0.0, False, {}


class NoSeed(Sign):
    def reset(self):
        return self.draw()


class NoInfo(Sign):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class Returning(Sign):
    def __init__(self, observation=(0.0,), reward=0.0):
        self.given = observation, reward

    def step(self, action):
        return *self.given, False, False, {}


class Confined(Sign):
    """Checks its own container."""

    def __init__(self, data):
        assert Path(data, "track.txt").read_text() == "oval"
        assert [name for _, name in socket.if_nameindex() if name.startswith("eth")] == []
        for forbidden in (Path(data, "new"), Path("/opt/new"), Path("/new")):
            try:
                forbidden.touch()
            except OSError:
                continue
            raise AssertionError(f"{forbidden} can be written")


class Slow(gymnasium.Env):
    """Episodes of ten slow steps."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left = 10
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(0.004)
        self.left -= 1
        return np.zeros(1, np.float32), 1.0, self.left == 0, False, {}
