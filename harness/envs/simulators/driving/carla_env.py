"""A Gymnasium env on CARLA's client, with the stub's view, actions and reward. It has met no real server.

The car and its camera are spawned once and moved at each reset, since servers are reported to leak and
crash over many respawns.
"""

import math
import queue
import time
from typing import Any

import carla
import gymnasium
import numpy as np

from harness.envs.simulators.driving import controls
from harness.envs.simulators.driving.camera import BEHIND_M, VIEW_M
from harness.envs.simulators.driving.score import Score
from harness.errors import CannotMakeEnv

PORT = 2000
TICK_S = 0.05
TICKS_PER_STEP = 2
SETTLING_TICKS = 10
LEAST_ADVANCE_M = 0.01
CALL_TIMEOUT_S = 30.0
LOAD_TIMEOUT_S = 300.0
CAR = "vehicle.*mkz*"


class Carla(gymnasium.Env[np.ndarray, Any]):
    def __init__(
        self, address: str | None = None, town: str = "Town04", size: int = 64, continuous: bool = False
    ) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = controls.action_space(continuous)
        host, _, port = (address or f"127.0.0.1:{PORT}").rpartition(":")
        self._client = _connect(host, int(port))
        self._client.set_timeout(LOAD_TIMEOUT_S)
        # Synchronous first, so that the new world never runs a step on its own.
        self._client.get_world().apply_settings(
            carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=TICK_S)
        )
        towns = [path.rpartition("/")[2] for path in self._client.get_available_maps()]
        if town not in towns:
            raise CannotMakeEnv(
                f"This CARLA has no {town}. Set env.kwargs.town to one of: {', '.join(towns)}."
            )
        self._world = self._client.load_world(town, reset_settings=False)
        self._client.set_timeout(CALL_TIMEOUT_S)
        self._map = self._world.get_map()
        self._starts = self._map.get_spawn_points()
        self._car = self._spawn_car()
        self._frames: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._camera = self._spawn_camera(size)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._car.set_target_velocity(carla.Vector3D())
        self._car.set_target_angular_velocity(carla.Vector3D())
        self._car.set_transform(self._starts[int(self.np_random.integers(len(self._starts)))])
        self._car.apply_control(carla.VehicleControl(brake=1.0))
        frame = self._advance(SETTLING_TICKS)
        self._score = Score()
        self._place = self._car.get_location()
        self._lane = self._map.get_waypoint(self._place)
        return frame, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._car.apply_control(carla.VehicleControl(**controls.control(action)._asdict()))
        frame = self._advance(TICKS_PER_STEP)
        before = self._place
        self._place = self._car.get_location()
        centre = self._follow_lane()
        ahead = centre.get_forward_vector()
        here = self._place
        along_m = (here.x - before.x) * ahead.x + (here.y - before.y) * ahead.y
        offset_m = abs((here.y - centre.location.y) * ahead.x - (here.x - centre.location.x) * ahead.y)
        return frame, *self._score.step(along_m, offset_m, self._car.get_velocity().length())

    def close(self) -> None:
        """Leaves the server running freely, or it would wait for this client's tick for ever."""
        self._camera.stop()
        self._camera.destroy()
        self._car.destroy()
        self._world.apply_settings(carla.WorldSettings(synchronous_mode=False))

    def _follow_lane(self) -> Any:
        """Moves along the lane in which the car began, and returns its centre there.

        The map's nearest lane would pay for weaving.
        """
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

    def _spawn_car(self) -> Any:
        blueprint = self._world.get_blueprint_library().filter(CAR)[0]
        for start in self._starts:
            car = self._world.try_spawn_actor(blueprint, start)
            if car is not None:
                return car
        raise RuntimeError("CARLA has no free spawn point for the car")

    def _spawn_camera(self, size: int) -> Any:
        blueprint = self._world.get_blueprint_library().find("sensor.camera.rgb")
        for name, value in {"image_size_x": size, "image_size_y": size, "fov": 90}.items():
            blueprint.set_attribute(name, str(value))
        above = carla.Transform(
            carla.Location(x=VIEW_M / 2 - BEHIND_M, z=VIEW_M / 2), carla.Rotation(pitch=-90)
        )
        camera = self._world.spawn_actor(blueprint, above, attach_to=self._car)
        camera.listen(self._frames.put)
        return camera

    def _advance(self, ticks: int) -> np.ndarray:
        for _ in range(ticks):
            tick = self._world.tick(CALL_TIMEOUT_S)
        image = self._frames.get(timeout=CALL_TIMEOUT_S)
        while image.frame < tick:  # Pictures arrive late, and those of earlier ticks come first.
            image = self._frames.get(timeout=CALL_TIMEOUT_S)
        bgra = np.frombuffer(image.raw_data, np.uint8).reshape(image.height, image.width, 4)
        return bgra[:, :, 2::-1].copy()


def _connect(host: str, port: int) -> Any:
    """Waits for a server that is still starting. `env.start_timeout_s` ends the wait."""
    while True:
        try:
            client = carla.Client(host, port)
            client.set_timeout(2.0)
            client.get_server_version()
        except RuntimeError:
            time.sleep(1)
        else:
            return client
