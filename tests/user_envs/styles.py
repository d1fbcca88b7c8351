"""Envs that are made, reset and observed in other ways than Gymnasium's own."""

import fcntl

import gymnasium
import numpy as np
from gymnasium import spaces
from shapes import Sign


class Configured(Sign):
    def __init__(self, env_config):
        self.settings = env_config
        self.place = (env_config.worker_index, env_config.vector_index)


class Optional(Sign):
    def __init__(self, config=None, render_mode=None):
        self.config = config


gymnasium.register("Configured-v0", Configured, max_episode_steps=5)


class Keeping(Sign):
    def __init__(self, **given):
        self.given = given

    def reset(self, *, seed=None, options=None):
        self.level = options.pop("level")
        return super().reset(seed=seed)


class Lidar(gymnasium.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        mission=spaces.Text(9),
        body=spaces.Dict(beams=spaces.Box(0, np.inf, (3,)), speed=spaces.Box(-99, 99, (2,))),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 20
        return self.step(0)[0], {}

    def step(self, action):
        self.left -= 1
        body = {
            "beams": [np.inf, 9 * self.np_random.random(), 2],
            "speed": self.np_random.uniform(-99, 99, 2),
        }
        return {"mission": "go", "body": body}, float(action), self.left == 0, False, {}


class Counts(Sign):
    observation_space = spaces.MultiDiscrete(np.full((10, 10), 10000))

    def draw(self):
        return np.full((10, 10), super().draw()[0] > 0, int)


class Only(Sign):
    """One may exist in a process or, with a lock file, on the machine."""

    exists = False

    def __init__(self, lock=None):
        if lock:
            self.file = open(lock, "w")  # noqa: PTH123, SIM115
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert not Only.exists, "the simulator is already running"
        Only.exists = True
