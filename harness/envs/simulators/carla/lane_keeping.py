"""Our own task as an experiment class, with the stub's view, actions and reward."""

import math
from typing import Any

import carla
import gymnasium
import numpy as np

from harness.envs.simulators.carla import scene
from harness.envs.simulators.carla.core import Core
from harness.envs.simulators.driving import controls
from harness.envs.simulators.driving.camera import BEHIND_M, VIEW_M
from harness.envs.simulators.driving.score import Score
from harness.errors import CannotMakeEnv

LEAST_ADVANCE_M = 0.01
DEFAULT_SIZE = 64


class LaneKeeping:
    """Pays for the metres in the lane in which the car began. The nearest lane would pay for weaving."""

    TICKS_PER_STEP = 2

    def __init__(self, config: dict[str, Any], core: Core, size: int | None, continuous: bool | None) -> None:
        if config.get("hero", {}).get("sensors"):
            raise CannotMakeEnv(
                "Lane keeping has its own camera. To use env.kwargs.hero.sensors, name the class that reads "
                "them in env.kwargs.experiment."
            )
        self._core = core
        self._size = scene.whole_number("size", DEFAULT_SIZE if size is None else size, least=1)
        self._is_continuous = scene.flag("continuous", continuous or False)
        camera = {
            "type": "sensor.camera.rgb",
            "transform": [VIEW_M / 2 - BEHIND_M, 0, VIEW_M / 2, 0, -90, 0],
            "image_size_x": self._size,
            "image_size_y": self._size,
            "fov": 90,
        }
        self.config = scene.merged(config, {"hero": {"sensors": {"above": camera}}})

    def get_observation_space(self) -> gymnasium.Space[Any]:
        return gymnasium.spaces.Box(0, 255, (self._size, self._size, 3), np.uint8)

    def get_action_space(self) -> gymnasium.Space[Any]:
        return controls.action_space(self._is_continuous)

    def reset(self) -> None:
        self._score = Score()
        self._has_driven = False
        self._place = self._core.hero.get_location()
        self._lane = self._core.map.get_waypoint(self._place)

    def compute_action(self, action: Any) -> Any:
        self._has_driven = True
        return carla.VehicleControl(**controls.control(action)._asdict())

    def get_observation(self, sensor_data: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        _, picture = sensor_data["above"]
        return picture, self._judge_step() if self._has_driven else {}

    def get_done_status(self, observation: Any, core: Core) -> bool:
        return self._is_done

    def compute_reward(self, observation: Any, core: Core) -> float:
        return self._reward

    def _judge_step(self) -> dict[str, Any]:
        """Works out the step's reward and whether it is the last, and returns its info."""
        before = self._place
        here = self._core.hero.get_location()
        self._place = here
        centre = self._follow_lane()
        ahead = centre.get_forward_vector()
        along_m = (here.x - before.x) * ahead.x + (here.y - before.y) * ahead.y
        offset_m = abs((here.y - centre.location.y) * ahead.x - (here.x - centre.location.x) * ahead.y)
        speed_m_s = self._core.hero.get_velocity().length()
        self._reward, self._is_done, _, info = self._score.step(along_m, offset_m, speed_m_s)
        return info

    def _follow_lane(self) -> Any:
        """Moves along the lane in which the car began, and returns its centre there."""
        here = self._place
        centre = self._lane.transform
        ahead = centre.get_forward_vector()
        past_m = (here.x - centre.location.x) * ahead.x + (here.y - centre.location.y) * ahead.y
        self._lane = min(
            self._lane.next(past_m) if past_m > LEAST_ADVANCE_M else (),
            key=lambda way: math.hypot(here.x - way.transform.location.x, here.y - way.transform.location.y),
            default=self._lane,
        )
        return self._lane.transform
