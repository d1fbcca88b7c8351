"""The driving task, for the stub and for CARLA alike. An episode's return is its metres in the lane."""

from dataclasses import dataclass
from typing import Any

from harness.envs.simulators.driving.road import LANE_HALF_WIDTH_M, ROAD_HALF_WIDTH_M

IDLE_M_S = 0.5
IDLE_STEPS = 30


@dataclass
class Score:
    idle_steps: int = 0

    def step(
        self, along_m: float, offset_m: float, speed_m_s: float
    ) -> tuple[float, bool, bool, dict[str, Any]]:
        """Returns the reward, terminated, truncated and info.

        An episode ends off the road, or after idling.
        """
        self.idle_steps = self.idle_steps + 1 if speed_m_s < IDLE_M_S else 0
        reward = along_m if offset_m <= LANE_HALF_WIDTH_M else 0.0
        terminated = offset_m > ROAD_HALF_WIDTH_M or self.idle_steps >= IDLE_STEPS
        return reward, terminated, False, {"speed_m_s": speed_m_s, "offset_m": offset_m}
