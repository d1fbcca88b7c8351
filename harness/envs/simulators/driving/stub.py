"""The built-in simulator as a Gymnasium env."""

import math
from typing import Any

import gymnasium
import numpy as np

from harness.envs.simulators.driving import controls
from harness.envs.simulators.driving.camera import Camera
from harness.envs.simulators.driving.car import Car
from harness.envs.simulators.driving.road import Road
from harness.envs.simulators.driving.score import Score
from harness.errors import CannotMakeEnv

STEP_S = 0.1
MIN_SIZE = 16
MAX_SIZE = 300

_leaked: list[bytes] = []


class CarlaStub(gymnasium.Env[np.ndarray, Any]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / STEP_S)}  # noqa: RUF012

    def __init__(
        self,
        size: int = 64,
        continuous: bool = False,
        noise: float = 0.0,
        leak_kib_per_step: float = 0,
        render_mode: str | None = None,
    ) -> None:
        if not (isinstance(size, int) and MIN_SIZE <= size <= MAX_SIZE):
            raise CannotMakeEnv(
                f"env.kwargs.size={size!r}: must be a whole number from {MIN_SIZE} to {MAX_SIZE}."
            )
        if not isinstance(continuous, bool):
            raise CannotMakeEnv(f"env.kwargs.continuous={continuous!r}: must be true or false.")
        for name, value in {"noise": noise, "leak_kib_per_step": leak_kib_per_step}.items():
            if not (isinstance(value, int | float) and value >= 0):
                raise CannotMakeEnv(f"env.kwargs.{name}={value!r}: must be a number, 0 or more.")
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = controls.action_space(continuous)
        self.render_mode = render_mode
        self._camera = Camera(size)
        self._noise = noise
        self._leak_bytes = int(leak_kib_per_step * 1024)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._road = Road(self.np_random)
        centre, slope = self._road.at(0.0)
        self._car = Car(0.0, float(centre) + self.np_random.uniform(-0.5, 0.5), math.atan(slope))
        self._score = Score()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        car = self._car
        from_x = car.x
        from_y = car.y
        car.drive(controls.control(action), STEP_S)
        centre, slope = map(float, self._road.at(car.x))
        stretch = math.hypot(1, slope)
        offset_m = abs(car.y - centre) / stretch
        along_m = (car.x - from_x + (car.y - from_y) * slope) / stretch
        if self._leak_bytes:
            _leaked.append(b"x" * self._leak_bytes)
        return self._observe(), *self._score.step(along_m, offset_m, car.speed)

    def render(self) -> Any:
        return self._camera.shoot(self._road, self._car)

    def _observe(self) -> np.ndarray:
        frame = self.render()
        if self._noise:
            grain = self.np_random.standard_normal(frame.shape, np.float32) * (255 * self._noise)
            frame = np.clip(frame + grain, 0, 255).astype(np.uint8)
        return frame
