"""A stand-in for CARLA's client: a car on straight lanes. It notes every call and every attribute read."""

import functools
import socket

USED = {"calls": set(), "attributes": set()}


def _noting(owner, name, function):
    @functools.wraps(function)
    def call(self, *arguments, **keywords):
        USED["calls"].add((owner, name, len(arguments), tuple(keywords)))
        return function(self, *arguments, **keywords)

    return call


class _Noted:
    """Public fields are kept in `_`, so that reading one can be noted."""

    def __init_subclass__(cls):
        for name, function in list(vars(cls).items()):
            if callable(function) and (name == "__init__" or not name.startswith("_")):
                setattr(cls, name, _noting(cls.__name__, name, function))

    def __getattr__(self, name):
        USED["attributes"].add((type(self).__name__, name))
        return self.__dict__["_"][name]


def _made(kind, **fields):
    made = object.__new__(kind)
    made._ = fields
    return made


class Vector3D(_Noted):
    def __init__(self, x=0.0, y=0.0, z=0.0):
        self._ = {"x": x, "y": y, "z": z}

    def length(self):
        return abs(self._["x"])


class Location(_Noted):
    def __init__(self, x=0.0, y=0.0, z=0.0):
        self._ = {"x": x, "y": y, "z": z}


class Rotation(_Noted):
    def __init__(self, pitch=0.0):
        pass


class Transform(_Noted):
    def __init__(self, location, rotation):
        self._ = {"location": location}

    def get_forward_vector(self):
        return _made(Vector3D, x=1.0, y=0.0)


class WorldSettings(_Noted):
    def __init__(self, synchronous_mode=False, fixed_delta_seconds=0.0):
        self._ = {"synchronous": synchronous_mode}


class VehicleControl(_Noted):
    def __init__(self, throttle=0.0, steer=0.0, brake=0.0):
        self._ = {"throttle": throttle, "steer": steer}


class Waypoint(_Noted):
    def next(self, distance):
        place = self._["transform"]._["location"]._
        return [_waypoint(place["x"] + distance, place["y"])]


def _waypoint(x, y):
    return _made(Waypoint, transform=_made(Transform, location=_made(Location, x=x, y=y)))


class Image(_Noted):
    pass


class Map(_Noted):
    def get_spawn_points(self):
        return [_made(Transform, location=_made(Location, x=x, y=0.0)) for x in (0.0, 50.0)]

    def get_waypoint(self, place):
        return _waypoint(place._["x"], round(place._["y"] / 3.5) * 3.5)  # in the nearest lane


class ActorBlueprint(_Noted):
    def set_attribute(self, name, value):
        assert isinstance(value, str)
        self._[name] = value


class BlueprintLibrary(_Noted):
    def filter(self, pattern):
        return [_made(ActorBlueprint)]

    def find(self, name):
        return _made(ActorBlueprint)


class Vehicle(_Noted):
    def apply_control(self, control):
        self._ |= control._

    def set_transform(self, transform):
        self._ |= transform._["location"]._

    def set_target_velocity(self, velocity):
        self._["throttle"] = 0.0

    def set_target_angular_velocity(self, velocity):
        self._["steer"] = 0.0

    def get_location(self):
        return _made(Location, x=self._["x"], y=self._["y"])

    def get_velocity(self):
        return _made(Vector3D, x=10 * self._["throttle"])

    def destroy(self):
        pass


class ServerSideSensor(_Noted):
    def listen(self, callback):
        self._["callback"] = callback

    def stop(self):
        pass

    def destroy(self):
        pass


class World(_Noted):
    def apply_settings(self, settings):
        self._ |= settings._

    def get_map(self):
        return _made(Map)

    def get_blueprint_library(self):
        return _made(BlueprintLibrary)

    def try_spawn_actor(self, blueprint, transform):
        if transform._["location"]._["x"] == 0:
            return None  # The first place is taken.
        self._["car"] = _made(Vehicle, x=0.0, y=0.0, throttle=0.0, steer=0.0)
        return self._["car"]

    def spawn_actor(self, blueprint, transform, attach_to):
        self._["camera"] = _made(ServerSideSensor, side=int(blueprint._["image_size_x"]))
        return self._["camera"]

    def tick(self, seconds):
        assert self._["synchronous"]
        self._["server"].sendall(b".")
        if not self._["server"].recv(1):
            raise RuntimeError("time-out while waiting for the simulator")
        car = self._["car"]._
        camera = self._["camera"]._
        car["x"] += car["throttle"] / 2
        car["y"] += car["steer"] / 2
        self._["frame"] += 1
        frame = self._["frame"]
        bgra = bytes([frame % 256, 2, 3, 255]) * camera["side"] ** 2
        camera["callback"](
            _made(Image, frame=frame, raw_data=bgra, width=camera["side"], height=camera["side"])
        )
        return frame


class Client(_Noted):
    def __init__(self, host, port):
        self._ = {"address": (host, port), "world": _made(World, frame=0, synchronous=False)}

    def set_timeout(self, seconds):
        pass

    def get_server_version(self):
        try:
            self._["world"]._["server"] = socket.create_connection(self._["address"])
        except OSError as error:
            raise RuntimeError("time-out while waiting for the simulator") from error

    def get_available_maps(self):
        return ["/Game/Carla/Maps/Town04", "/Game/Carla/Maps/Town10HD_Opt"]

    def get_world(self):
        return self._["world"]

    def load_world(self, map_name, reset_settings=True):
        self._["world"]._["synchronous"] &= not reset_settings
        return self._["world"]
