"""A kinematic bicycle with drag and limited grip. Metres, seconds and radians; y lies to the right of x."""

import math
from dataclasses import dataclass

from harness.envs.simulators.driving.controls import Control

WHEELBASE_M = 2.8
LENGTH_M = 4.4
WIDTH_M = 1.9
MAX_WHEEL_ANGLE = 0.5
STEERING_LAG_S = 0.15
ENGINE_M_S2 = 4.5
BRAKE_M_S2 = 8.0
ROLLING_M_S2 = 0.3
GRIP_M_S2 = 8.0
DRAG_PER_M = 0.016


@dataclass
class Car:
    x: float
    y: float
    heading: float
    speed: float = 0.0
    wheel_angle: float = 0.0

    def drive(self, control: Control, dt_s: float) -> None:
        wanted = control.steer * MAX_WHEEL_ANGLE
        self.wheel_angle += (wanted - self.wheel_angle) * (1 - math.exp(-dt_s / STEERING_LAG_S))
        resistance = control.brake * BRAKE_M_S2 + ROLLING_M_S2 + DRAG_PER_M * self.speed**2
        self.speed = max(0.0, self.speed + (control.throttle * ENGINE_M_S2 - resistance) * dt_s)
        # A turn tighter than the tyres can hold becomes understeer.
        tightest = GRIP_M_S2 / max(self.speed**2, 1e-6)
        curvature = min(max(math.tan(self.wheel_angle) / WHEELBASE_M, -tightest), tightest)
        slip = math.atan(curvature * WHEELBASE_M / 2)
        self.x += self.speed * math.cos(self.heading + slip) * dt_s
        self.y += self.speed * math.sin(self.heading + slip) * dt_s
        self.heading += self.speed * math.cos(slip) * curvature * dt_s
