"""The fake's blueprints, with a few of each one's attributes."""

from fnmatch import fnmatchcase

import carla
from fake_noting import Noted, made

TYPES = {
    bool: carla.ActorAttributeType.Bool,
    int: carla.ActorAttributeType.Int,
    float: carla.ActorAttributeType.Float,
    str: carla.ActorAttributeType.String,
}
CAMERA = {"image_size_x": 800, "image_size_y": 600, "fov": 90.0, "sensor_tick": 0.0}
LIDAR = {"channels": 32, "range": 10.0, "sensor_tick": 0.0}
CAMERAS = ("rgb", "depth", "semantic_segmentation", "instance_segmentation", "normals", "optical_flow", "dvs")
DEFAULTS = {
    "vehicle.lincoln.mkz_2020": {"color": "0,0,0"},
    "vehicle.lincoln.mkz_2017": {"color": "0,0,0"},
    "vehicle.audi.tt": {"color": "0,0,0"},
    "vehicle.tesla.cybertruck": {},
    "walker.pedestrian.0002": {"is_invincible": True},
    "walker.pedestrian.0001": {"is_invincible": True},
    "controller.ai.walker": {},
    **{f"sensor.camera.{name}": CAMERA for name in CAMERAS},
    "sensor.lidar.ray_cast": LIDAR,
    "sensor.lidar.ray_cast_semantic": LIDAR,
    "sensor.other.radar": {"range": 100.0, "sensor_tick": 0.0},
    "sensor.other.gnss": {"noise_seed": 0, "sensor_tick": 0.0},
    "sensor.other.imu": {"noise_seed": 0, "sensor_tick": 0.0},
    "sensor.other.lane_invasion": {},
    "sensor.other.collision": {},
    "sensor.other.obstacle": {"distance": 5.0, "only_dynamics": False, "sensor_tick": 0.0},
}


class ActorAttribute(Noted):
    pass


class ActorBlueprint(Noted):
    def __iter__(self):
        return map(self._attribute, self._values)

    def has_attribute(self, name):
        return name in self._values

    def get_attribute(self, name):
        return self._attribute(name)

    def set_attribute(self, name, value):
        assert isinstance(value, str)
        kind = type(self._values[name])
        self._values[name] = {"true": True, "false": False}[value] if kind is bool else kind(value)

    def _attribute(self, name):
        kind = TYPES[type(self._values[name])]
        colours = ["255,0,0", "0,0,255"]
        return made(ActorAttribute, id=name, type=kind, is_modifiable=True, recommended_values=colours)


class BlueprintLibrary(Noted):
    def filter(self, pattern):
        return [_blueprint(name) for name in DEFAULTS if fnmatchcase(name, pattern)]

    def find(self, name):
        return _blueprint(name)


def _blueprint(name):
    return made(ActorBlueprint, id=name, _values={"role_name": "", **DEFAULTS[name]})
