"""What the tests of env=carla share. Importing this skips them where CARLA has no client."""

import importlib
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

carla = pytest.importorskip("carla", reason="CARLA has no client for this Python")

FAKE = Path(__file__).parents[2] / "fake_carla"
sys.path.append(str(FAKE))
fake_client, fake_noting, fake_town = map(
    importlib.import_module, ("fake_client", "fake_noting", "fake_town")
)
sys.path.remove(str(FAKE))
Server = sys.modules.pop("server").Server

ON_THE_STRAIGHT = "50,1.75,0"  # in the inner lane, 10 m before the traffic light
AHEAD = (1.0, 0.0)
RIGHT = (0.0, 1.0)
STAND = (0.0, 0.0)


class Watcher:
    """An experiment that takes a throttle and a steering angle, and hands all sensor data on in its info."""

    def __init__(self, config):
        self.config = config

    def reset(self):
        pass

    def get_action_space(self):
        return gymnasium.spaces.Box(-1, 1, (2,))

    def get_observation_space(self):
        return gymnasium.spaces.Box(0, 1, (1,))

    def compute_action(self, action):
        return carla.VehicleControl(*map(float, action))

    def get_observation(self, sensor_data):
        return np.zeros(1, np.float32), sensor_data

    def get_done_status(self, observation, core):
        return False

    def compute_reward(self, observation, core):
        return core.hero.get_velocity().length()


def hero(**sensors):
    """Returns the settings of a hero that begins on the straight."""
    return {"sensors": sensors, "spawn_points": [ON_THE_STRAIGHT]}


def sensed(env, action):
    return env.step(action)[-1]


def put(env, name, x, y):
    """Spawns an actor as an experiment would."""
    world = env.core.world
    place = carla.Transform(carla.Location(x, y, 0), carla.Rotation())
    return world.spawn_actor(world.get_blueprint_library().find(name), place, attach_to=None)
