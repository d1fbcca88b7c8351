"""Stands in for those classes of CARLA's client that need a server. Maps and all values are the real ones.

The world lives here, in the client. Its data arrives in another thread, as the real client's does.
"""

import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import carla
import fake_town
from fake_actors import Actor, TrafficLight, Vehicle, Walker, WalkerAIController, copied
from fake_blueprints import BlueprintLibrary
from fake_noting import Noted, made
from fake_sensors import ServerSideSensor
from server import DONE, LOAD, TICK

TOWNS = ("Town04", "Town05_Opt", "Town10HD_Opt")
KINDS = {"vehicle": Vehicle, "walker": Walker, "controller": WalkerAIController, "sensor": ServerSideSensor}
EXTENTS = {Vehicle: (2.4, 1.0, 0.7), Walker: (0.2, 0.2, 0.9)}
ROOM_M = 2.5
EDGE_M = 30  # from the nearest lane. A car that goes further falls, and is removed.
LIGHT_S = 60.0


class Map(carla.Map):
    """The real map, with the spawn points that only a server's has."""

    def get_spawn_points(self):
        places = [(road, lane, s) for road in (1, 2) for lane in (-1, 1) for s in range(10, 240, 30)]
        return [self.get_waypoint_xodr(*place).transform for place in places]


class ActorSnapshot(Noted):
    def get_transform(self):
        return self._transform


class WorldSnapshot(Noted):
    def __iter__(self):
        return iter(self._actors.values())

    def has_actor(self, actor_id):
        return actor_id in self._actors


class TrafficManager(Noted):
    def get_port(self):
        return self._port

    def set_synchronous_mode(self, is_on):
        self._is_synchronous = is_on

    def set_hybrid_physics_mode(self, is_on):
        self._is_hybrid = is_on

    def set_random_device_seed(self, seed):
        self._random = random.Random(seed)

    def shut_down(self):
        self._is_running = False


class World(Noted):
    _delay_s = 0  # before each tick's events arrive, and again before its measurements do

    def apply_settings(self, settings):
        assert isinstance(settings, carla.WorldSettings)
        self._settings = settings

    def set_weather(self, weather):
        assert isinstance(weather, carla.WeatherParameters)
        self._weather = weather

    def get_map(self):
        return self._map

    def get_blueprint_library(self):
        return made(BlueprintLibrary)

    def set_pedestrians_seed(self, seed):
        self._random = random.Random(seed)

    def get_random_location_from_navigation(self):
        if self._random.random() < 0.1:  # The real search also gives up at times.
            return None
        place = (self._random.choice((1, 2)), self._random.choice((-3, 3)), self._random.uniform(0, 240))
        return self._map.get_waypoint_xodr(*place).transform.location

    def reset_all_traffic_lights(self):
        self._light._ticks = 0

    def get_actors(self, actor_ids):
        assert isinstance(actor_ids, list)
        return [self._actors[each] for each in actor_ids]

    def get_snapshot(self):
        return self._snapshot

    def on_tick(self, callback):
        number = max(self._listeners, default=0) + 1
        self._listeners[number] = callback
        return number

    def remove_on_tick(self, callback_id):
        del self._listeners[callback_id]

    def try_spawn_actor(self, blueprint, transform):
        if any(body._transform.location.distance(transform.location) < ROOM_M for body in self._bodies()):
            return None
        if transform.location.z < 0:
            return None  # It would be in the ground.
        return self._spawn(blueprint, transform, None)

    def spawn_actor(self, blueprint, transform, attach_to):
        return self._spawn(blueprint, transform, attach_to)

    def tick(self, seconds):
        assert self._settings.synchronous_mode
        self._ask(TICK)
        self._frame += 1
        for actor in list(self._actors.values()):
            actor._advance(self._settings.fixed_delta_seconds)
            if isinstance(actor, Vehicle) and self._is_off_the_map(actor._transform.location):
                del self._actors[actor._["id"]]
        self._snapshot = self._new_snapshot()
        sensors = [actor for actor in self._actors.values() if getattr(actor, "_callback", None)]
        sensors = [sensor for sensor in sensors if sensor._parent._["id"] in self._actors]
        events = [(each._callback, data) for each in sensors for data in each._events(self._frame)]
        self._post.submit(
            self._deliver, events + [(each, self._snapshot) for each in self._listeners.values()]
        )
        measured = [(each._callback, data) for each in sensors for data in each._measurements(self._frame)]
        self._post.submit(self._deliver, measured)
        return self._frame

    def _deliver(self, letters):
        time.sleep(self._delay_s)
        for callback, data in letters:
            callback(data)

    def _ask(self, request):
        try:
            self._server.sendall(request)
            answer = self._server.recv(1)
        except OSError:
            answer = b""
        if not answer:
            raise RuntimeError("time-out while waiting for the simulator")
        if answer != DONE:
            raise RuntimeError("trying to access an expired episode")

    def _is_off_the_map(self, location):
        return self._map.get_waypoint(location).transform.location.distance(location) > EDGE_M

    def _new_snapshot(self):
        actors = {
            number: made(ActorSnapshot, id=number, _transform=copied(actor._transform))
            for number, actor in self._actors.items()
        }
        return made(WorldSnapshot, frame=self._frame, _actors=actors)

    def _bodies(self):
        return [actor for actor in self._actors.values() if type(actor) in EXTENTS]

    def _spawn(self, blueprint, transform, parent):
        name = blueprint._["id"]
        return self._add(
            KINDS[name.split(".")[0]], name, transform, _parent=parent, _values=blueprint._values
        )

    def _add(self, kind, type_id, transform, **fields):
        self._spawned.append(type_id)
        box = carla.BoundingBox(carla.Location(), carla.Vector3D(*EXTENTS.get(kind, (0, 0, 0))))
        fields |= {"_world": self, "_born_frame": self._frame, "_velocity": carla.Vector3D()}
        number = len(self._spawned)
        actor = made(
            kind, id=number, type_id=type_id, bounding_box=box, _transform=copied(transform), **fields
        )
        self._actors[number] = actor
        return actor

    def _load(self, town, layers):
        self._ask(LOAD)
        self._town = town
        self._layers = layers
        self._map = Map(town, fake_town.opendrive())
        self._post = ThreadPoolExecutor(1)
        self._random = random.Random()
        self._weather = None
        self._manager = None
        self._actors = {}
        self._listeners = {}
        self._spawned = []  # the type of every actor so far
        self._add(Actor, "spectator", carla.Transform())
        post = self._map.get_waypoint_xodr(1, -3, LIGHT_S).transform
        stops = [self._map.get_waypoint_xodr(1, lane, LIGHT_S - 3) for lane in (-1, -2)]
        self._light = self._add(TrafficLight, "traffic.traffic_light", post, _stops=stops)


class Client(Noted):
    def __init__(self, host, port):
        self._ = {}
        self._address = (host, port)
        self._world = made(World, _frame=0, _settings=carla.WorldSettings(), _server=None)

    def __del__(self):
        if self._world._server:
            self._world._server.close()

    def set_timeout(self, seconds):
        assert seconds > 0

    def get_server_version(self):
        try:
            self._world._server = socket.create_connection(self._address)
        except OSError as error:
            raise RuntimeError("time-out while waiting for the simulator") from error

    def get_available_maps(self):
        return [f"/Game/Carla/Maps/{town}" for town in TOWNS]

    def get_world(self):
        return self._world

    def load_world(self, map_name, reset_settings=True, map_layers=carla.MapLayer.All):
        if reset_settings:
            self._world._settings = carla.WorldSettings()
        self._world._load(map_name, map_layers)
        return self._world

    def get_trafficmanager(self, port):
        self._world._manager = made(TrafficManager, _port=port, _is_synchronous=False, _is_running=True)
        return self._world._manager

    def apply_batch_sync(self, commands):
        for command in commands:
            assert isinstance(command, carla.command.DestroyActor)
            actor = self._world._actors.pop(command.actor_id, None)
            assert not getattr(actor, "_is_started", False), "a walker's controller must be stopped first"
            assert not getattr(actor, "_callback", None), "a sensor must be stopped first"
