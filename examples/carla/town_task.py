"""A task for env=carla: drive far, on the road, and hit nothing. See docs/carla.md."""

import itertools
from collections import deque
from typing import Any

import carla
import numpy as np
from gymnasium import spaces

THROTTLES = (0.0, 0.4, 0.8)
STEERS = (0.0, -0.2, 0.2, -0.6, 0.6)
CONTROLS = [
    *(carla.VehicleControl(throttle, steer) for throttle, steer in itertools.product(THROTTLES, STEERS)),
    carla.VehicleControl(brake=1.0),
]
IDLE_M_S = 0.5
PENALTY = 10.0


class TownTask:
    def __init__(self, config: dict[str, Any]) -> None:
        self.size = config["hero"]["sensors"]["birdview"]["size"]
        self.settings = config["others"]

    def get_action_space(self) -> spaces.Space[Any]:
        return spaces.Discrete(len(CONTROLS))

    def get_observation_space(self) -> spaces.Space[Any]:
        return spaces.Box(0, 255, (self.size, self.size, 3 * self.settings["framestack"]), np.uint8)

    def reset(self) -> None:
        self.frames: deque[np.ndarray] = deque(maxlen=self.settings["framestack"])
        self.steps = 0
        self.idle_steps = 0
        self.has_failed = False

    def compute_action(self, action: int) -> carla.VehicleControl:
        return CONTROLS[action]

    def get_observation(self, sensor_data: dict[str, tuple[int, Any]]) -> tuple[np.ndarray, dict[str, Any]]:
        _frame, picture = sensor_data["birdview"]
        self.frames.append(picture)
        while len(self.frames) < self.settings["framestack"]:
            self.frames.append(picture)
        self.has_failed = "crash" in sensor_data
        return np.concatenate(list(self.frames), axis=2), {}

    def get_done_status(self, observation: np.ndarray, core: Any) -> bool:
        self.steps += 1
        self.idle_steps = self.idle_steps + 1 if core.hero.get_velocity().length() < IDLE_M_S else 0
        is_off_road = core.map.get_waypoint(core.hero.get_location(), project_to_road=False) is None
        if is_off_road or self.idle_steps >= self.settings["most_idle_steps"]:
            self.has_failed = True
        return self.has_failed or self.steps >= self.settings["most_steps"]

    def compute_reward(self, observation: np.ndarray, core: Any) -> float:
        """Pays a tenth of the speed along the lane."""
        if self.has_failed:
            return -PENALTY
        lane = core.map.get_waypoint(core.hero.get_location())
        return core.hero.get_velocity().dot(lane.transform.get_forward_vector()) / 10
