"""The world on CARLA's server, which an experiment sees as its `core`.

The town is loaded once. The hero and its sensors are spawned once and moved at each reset, since servers are
reported to leak and crash over many reloads and respawns.
"""

import math
import time
import warnings
from contextlib import ExitStack, suppress
from typing import Any

import carla
import numpy as np

from harness.envs.simulators import arguments
from harness.envs.simulators.carla import blueprints, scene
from harness.envs.simulators.carla.birdview import Birdviews
from harness.envs.simulators.carla.sensors import Reading, Sensors
from harness.envs.simulators.carla.traffic import SEEDS, Traffic
from harness.errors import CannotMakeEnv, EnvFault

TRAFFIC_MANAGER_PORT_OFFSET = 3  # The server's own ports are the three before it.
MAX_TIMESTEP_S = 0.1  # CARLA's physics takes at most ten steps of 0.01 s in a tick.
SETTLING_S = 0.5  # for the hero to drop onto the road
LEAST_SETTLING_TICKS = 3
LOAD_TIMEOUT_S = 300.0
SHORT_TIMEOUT_S = 2.0


class Core:
    """Has the `client`, the `world`, its `map`, the `hero`, and a `traffic_manager` if there is traffic."""

    def __init__(self, timestep_s: object, timeout_s: object, has_map_assets: object) -> None:
        self.timestep_s = scene.positive_number("timestep", timestep_s, most=MAX_TIMESTEP_S)
        self._timeout_s = scene.positive_number("timeout_s", timeout_s)
        self._has_map_assets = scene.flag("enable_map_assets", has_map_assets)
        self.client: Any = None
        self.world: Any = None
        self.map: Any = None
        self.hero: Any = None
        self.traffic_manager: Any = None
        self._closing = ExitStack()

    def start(self, address: str, wanted: scene.Scene) -> None:
        """Connects to the server, and sets the scene up. If that fails, it closes."""
        try:
            self._start(address, wanted)
        except Exception:
            self.close()
            raise

    def reset(self, rng: np.random.Generator) -> dict[str, Reading]:
        """Begins the episode that `rng` decides, and returns the sensors' first values."""
        start = self._starts[int(rng.integers(len(self._starts)))]
        traffic_seed = int(rng.integers(SEEDS))
        if self._scene.weathers:
            self.world.set_weather(self._scene.weathers[int(rng.integers(len(self._scene.weathers)))])
        self._destroy(self._traffic.remove())
        if self.hero is None:
            self._spawn_hero()
        self.hero.set_target_velocity(carla.Vector3D())
        self.hero.set_target_angular_velocity(carla.Vector3D())
        self.hero.set_transform(start)
        # Left in neutral, a car ignores its throttle for two seconds. The first action shifts to automatic.
        self.hero.apply_control(carla.VehicleControl(brake=1.0, manual_gear_shift=True, gear=1))
        self.world.reset_all_traffic_lights()
        self._tick()  # Only now is the hero's former place free.
        self._traffic.spawn(traffic_seed, start.location)
        frame = self._tick()
        self._traffic.walk()
        settling_ticks = max(math.ceil(round(SETTLING_S / self.timestep_s, 6)), LEAST_SETTLING_TICKS)
        for _ in range(settling_ticks - LEAST_SETTLING_TICKS):
            self._sensors.forget(frame)
            frame = self._tick()
        self._sensors.forget(frame)
        sensor_data = self._read(self._tick())
        if sensor_data is None:
            raise EnvFault(f"CARLA removed the hero as soon as it stood at {start.location}.")
        return sensor_data

    def step(self, control: Any, ticks: int) -> dict[str, Reading] | None:
        """Drives for some ticks, and returns the sensors' values. It returns None if the hero is gone."""
        if not isinstance(control, carla.VehicleControl):
            raise EnvFault(f"compute_action() must return a carla.VehicleControl, and gave {control!r:.80}.")
        self.hero.apply_control(control)
        for _ in range(ticks):
            frame = self._tick()
        return self._read(frame)

    def close(self) -> None:
        """Removes our actors, and lets the server run freely, or it would wait for our tick for ever."""
        if self.client is not None:
            self.client.set_timeout(SHORT_TIMEOUT_S)
        with suppress(RuntimeError):  # The server may be gone.
            self._closing.close()
        self.hero = None
        self.world = None
        self.client = None

    def _start(self, address: str, wanted: scene.Scene) -> None:
        self._scene = wanted
        host, _, port = address.rpartition(":")
        self.client = _connect(host, int(port))
        self.client.set_timeout(max(LOAD_TIMEOUT_S, self._timeout_s))
        self._load_town()
        self.client.set_timeout(self._timeout_s)
        self.map = self.world.get_map()
        self._hero_blueprint = blueprints.hero(self.world.get_blueprint_library(), wanted.blueprint)
        self._sensors = Sensors(self.world, wanted.sensors, self._timeout_s)
        self._views = Birdviews(self.world, self.map, wanted.views)
        points = self.map.get_spawn_points()
        self._traffic = Traffic(self.client, self.world, points, wanted.background)
        self._closing.callback(self._traffic.close)
        self._closing.callback(self._remove_hero)
        self._closing.callback(lambda: self._destroy(self._traffic.remove()))
        self._traffic.start_manager(int(port) + TRAFFIC_MANAGER_PORT_OFFSET)
        self.traffic_manager = self._traffic.manager
        self._starts = self._own_starts() if wanted.spawn_points else points
        self._spawn_hero()

    def _load_town(self) -> None:
        towns = [path.rpartition("/")[2] for path in self.client.get_available_maps()]
        town = arguments.known_name("town", self._scene.town, towns, "town of this CARLA")
        # Synchronous first, so that the new world never runs a step on its own.
        settings = carla.WorldSettings(
            synchronous_mode=True,
            no_rendering_mode=not self._scene.needs_rendering,
            fixed_delta_seconds=self.timestep_s,
        )
        self.world = self.client.get_world()
        self._closing.callback(lambda: self.world.apply_settings(carla.WorldSettings(synchronous_mode=False)))
        self.world.apply_settings(settings)
        layers = carla.MapLayer.All if self._has_map_assets else carla.MapLayer.NONE
        self.world = self.client.load_world(town, reset_settings=False, map_layers=layers)

    def _own_starts(self) -> list[Any]:
        """Returns those of the user's spawn points that have room. A move there would not check that."""
        starts = []
        for place in self._scene.spawn_points:
            start = scene.transform(place)
            if len(place) == 3:
                start.rotation = self.map.get_waypoint(start.location).transform.rotation
            trial = self.world.try_spawn_actor(self._hero_blueprint, start)
            if trial is None:
                warnings.warn(
                    f"The spawn point {place} is left out: the hero has no room there.", stacklevel=1
                )
            else:
                self._destroy([trial])
                starts.append(start)
        return starts

    def _spawn_hero(self) -> None:
        for start in self._starts:
            self.hero = self.world.try_spawn_actor(self._hero_blueprint, start)
            if self.hero is not None:
                self._sensors.attach(self.hero)
                return
        raise CannotMakeEnv(
            "The hero has room at no spawn point. Give others in env.kwargs.hero.spawn_points."
        )

    def _remove_hero(self) -> None:
        if self.hero is not None:
            self._destroy([*self._sensors.detach(), self.hero])
            self.hero = None

    def _destroy(self, actors: list[Any]) -> None:
        """Destroys actors in one call. It is no error if the server has already removed one."""
        if actors:
            self.client.apply_batch_sync([carla.command.DestroyActor(actor.id) for actor in actors])

    def _tick(self) -> int:
        return self.world.tick(self._timeout_s)

    def _read(self, frame: int) -> dict[str, Reading] | None:
        snapshot = self.world.get_snapshot()
        if not snapshot.has_actor(self.hero.id):  # CARLA removes a car that falls off the map.
            self._remove_hero()
            return None
        pictures = self._views.draw(snapshot, self.hero.id)  # The sensors' data arrives meanwhile.
        return {name: (frame, picture) for name, picture in pictures.items()} | self._sensors.read(frame)


def _connect(host: str, port: int) -> Any:
    """Waits for a server that is still starting. `env.start_timeout_s` ends the wait."""
    while True:
        try:
            client = carla.Client(host, port)
            client.set_timeout(SHORT_TIMEOUT_S)
            client.get_server_version()
        except RuntimeError:
            time.sleep(1)
        else:
            return client
