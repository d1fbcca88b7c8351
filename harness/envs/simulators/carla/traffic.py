"""The vehicles and walkers round the hero, which each episode gets anew from its seed."""

import warnings
from typing import Any

import carla
import numpy as np

from harness.envs.simulators.carla import blueprints, scene
from harness.errors import CannotMakeEnv

HERO_ROOM_M = 8.0  # No other actor begins this near the hero.
WALKER_HEIGHT_M = 1.0  # above the pavement, or it would begin stuck in it
TRIES_PER_WALKER = 10
TRIES_PER_PLACE = 100
SEEDS = 2**31


class Traffic:
    def __init__(self, client: Any, world: Any, points: list[Any], wanted: scene.Background) -> None:
        """Checks that the town can hold the traffic. `points` are the town's spawn points."""
        if wanted.vehicles >= max(len(points), 1):
            raise CannotMakeEnv(
                f"env.kwargs.background_activity.n_vehicles is {wanted.vehicles}, and the town has room for "
                f"{max(len(points) - 1, 0)} beside the hero."
            )
        if wanted.walkers and _pavement_place(world) is None:
            raise CannotMakeEnv(
                "The town has no paths for walkers. Set env.kwargs.background_activity.n_walkers=0."
            )
        self._client = client
        self._world = world
        self._points = points
        self._wanted = wanted
        self._library = world.get_blueprint_library()
        self._vehicle_names = blueprints.names(self._library, "vehicle.*")
        self._walker_names = blueprints.names(self._library, "walker.pedestrian.*")
        self.manager: Any = None
        self._actors: list[Any] = []
        self._controllers: list[Any] = []
        self._walking: list[Any] = []

    def start_manager(self, port: int) -> None:
        """Starts the traffic manager, which drives the vehicles from this process, if there are any."""
        if self._wanted.vehicles:
            self.manager = self._client.get_trafficmanager(port)
            self.manager.set_synchronous_mode(True)
            self.manager.set_hybrid_physics_mode(self._wanted.is_hybrid)

    def spawn(self, episode_seed: int, hero_place: Any) -> None:
        """Puts the vehicles and walkers in the world. The world must tick before `walk` is called."""
        rng = np.random.default_rng([episode_seed, self._wanted.seed])
        if self._wanted.vehicles:
            self.manager.set_random_device_seed(int(rng.integers(SEEDS)))
            count = self._spawn_vehicles(rng, hero_place)
            _warn_if_fewer(count, self._wanted.vehicles, "vehicles")
        if self._wanted.walkers:
            self._world.set_pedestrians_seed(int(rng.integers(SEEDS)))
            self._spawn_walkers(rng, hero_place)
            _warn_if_fewer(len(self._controllers), self._wanted.walkers, "walkers")

    def walk(self) -> None:
        for controller in self._controllers:
            controller.start()
            self._walking.append(controller)
            controller.go_to_location(_pavement_place(self._world))

    def remove(self) -> list[Any]:
        """Stops the walkers, and returns all actors to be destroyed."""
        for controller in self._walking:
            controller.stop()
        actors = self._controllers + self._actors
        self._walking = []
        self._controllers = []
        self._actors = []
        return actors

    def close(self) -> None:
        if self.manager is not None:
            self.manager.set_synchronous_mode(False)
            self.manager.shut_down()
            self.manager = None

    def _spawn_vehicles(self, rng: np.random.Generator, hero_place: Any) -> int:
        """Returns how many found a free place."""
        count = 0
        for index in rng.permutation(len(self._points)):
            blueprint = self._library.find(str(rng.choice(self._vehicle_names)))
            blueprint.set_attribute("role_name", "autopilot")
            if blueprint.has_attribute("color"):
                colours = blueprint.get_attribute("color").recommended_values
                blueprint.set_attribute("color", str(rng.choice(colours)))
            vehicle = self._try_spawn(blueprint, self._points[index], hero_place)
            if vehicle is not None:
                vehicle.set_autopilot(True, self.manager.get_port())
                count += 1
            if count == self._wanted.vehicles:
                break
        return count

    def _spawn_walkers(self, rng: np.random.Generator, hero_place: Any) -> None:
        mind = self._library.find("controller.ai.walker")
        for _ in range(self._wanted.walkers * TRIES_PER_WALKER):
            blueprint = self._library.find(str(rng.choice(self._walker_names)))
            if blueprint.has_attribute("is_invincible"):
                blueprint.set_attribute("is_invincible", "false")
            place = _pavement_place(self._world)
            place.z += WALKER_HEIGHT_M
            walker = self._try_spawn(blueprint, carla.Transform(place, carla.Rotation()), hero_place)
            if walker is not None:
                self._controllers.append(self._world.spawn_actor(mind, carla.Transform(), attach_to=walker))
            if len(self._controllers) == self._wanted.walkers:
                break

    def _try_spawn(self, blueprint: Any, transform: Any, hero_place: Any) -> Any:
        """Returns a new actor, or None if its place is taken or too near the hero."""
        if transform.location.distance(hero_place) < HERO_ROOM_M:
            return None
        actor = self._world.try_spawn_actor(blueprint, transform)
        if actor is not None:
            self._actors.append(actor)
        return actor


def _pavement_place(world: Any) -> Any:
    """Returns a random place for a walker, or None if the town has none. CARLA's own search may give up."""
    places = (world.get_random_location_from_navigation() for _ in range(TRIES_PER_PLACE))
    return next((place for place in places if place is not None), None)


def _warn_if_fewer(count: int, wanted: int, what: str) -> None:
    if count < wanted:
        warnings.warn(
            f"An episode has {count} of the {wanted} {what}: no other place was free.", stacklevel=1
        )
