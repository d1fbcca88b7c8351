"""Reads an experiment's config into what the world must hold, and refuses what needs no server to refuse."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import carla

from harness.envs.simulators import arguments
from harness.envs.simulators.carla import readings
from harness.errors import CannotMakeEnv

BIRDVIEW = "sensor.birdview"
DEFAULTS: dict[str, Any] = {
    "hero": {"blueprint": "vehicle.*mkz*", "sensors": {}, "spawn_points": []},
    "background_activity": {"n_vehicles": 0, "n_walkers": 0, "tm_hybrid_mode": True, "seed": None},
    "town": "Town04",
    "weather": None,
}
BIRDVIEW_DEFAULTS = {"size": 300, "radius": 15}
MAX_BIRDVIEW_PIXELS = 2048
MAX_BIRDVIEW_RADIUS_M = 200
PLACE = "x,y,z or x,y,z,roll,pitch,yaw"


@dataclass(frozen=True)
class Sensor:
    """A sensor of the server's."""

    type: str
    transform: Any
    attributes: dict[str, Any]
    period_ticks: int  # for how many ticks one value stands


@dataclass(frozen=True)
class View:
    """A bird's-eye view."""

    size: int
    radius_m: float


@dataclass(frozen=True)
class Background:
    vehicles: int
    walkers: int
    is_hybrid: bool
    seed: int


@dataclass(frozen=True)
class Scene:
    town: str
    weathers: list[Any]  # Each episode has one of these. Without any, the town keeps its own.
    blueprint: str
    spawn_points: list[list[float]]
    sensors: dict[str, Sensor]
    views: dict[str, View]
    background: Background

    @property
    def needs_rendering(self) -> bool:
        return any(sensor.type.startswith("sensor.camera.") for sensor in self.sensors.values())


def experiment_config(
    config: object, hero: object, background_activity: object, town: object, weather: object
) -> dict[str, Any]:
    """Returns the one dict that an experiment's constructor gets. It has only what the user has set."""
    given: dict[str, Any] = {}
    for key, section in {"hero": hero, "background_activity": background_activity}.items():
        what = f"setting of ours (a setting of your class's goes under env.kwargs.config.{key})"
        for name, value in _mapping(key, section).items():
            given.setdefault(key, {})[arguments.known_name(key, str(name), DEFAULTS[key], what)] = value
    if town is not None:
        given["town"] = town
    if weather is not None:
        given["weather"] = weather
    return merged(_mapping("config", config), given)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with the changes, at every depth. No mapping of `changes` is shared with the result."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            former = result.get(key)
            value = merged(former if isinstance(former, Mapping) else {}, value)
        result[key] = value
    return result


def read(config: Mapping[str, Any], timestep_s: float) -> Scene:
    """Returns the scene of an experiment's config."""
    config = merged(DEFAULTS, config)
    hero = _mapping("hero", config["hero"])
    sensors = {}
    views = {}
    for name, given in _mapping("hero.sensors", hero["sensors"]).items():
        key = f"hero.sensors.{name}"
        attributes = _mapping(key, given)
        types = [*readings.FORMATS, BIRDVIEW]
        kind = arguments.known_name(f"{key}.type", str(attributes.pop("type", "")), types, "type of sensor")
        if kind == BIRDVIEW:
            views[name] = _view(key, attributes)
        else:
            sensors[name] = _sensor(key, kind, attributes, timestep_s)
    points = hero["spawn_points"] or []
    if not isinstance(points, list | tuple):
        raise _wrong("hero.spawn_points", f"a list of places, each {PLACE}", points)
    return Scene(
        town=str(config["town"]),
        weathers=_weathers(config["weather"]),
        blueprint=str(hero["blueprint"]),
        spawn_points=[_place("hero.spawn_points", point) for point in points],
        sensors=sensors,
        views=views,
        background=_background(_mapping("background_activity", config["background_activity"])),
    )


def transform(place: list[float]) -> Any:
    """Returns CARLA's transform for x, y, z, and for roll, pitch and yaw if the place has them."""
    x, y, z = place[:3]
    roll, pitch, yaw = place[3:] or (0.0, 0.0, 0.0)
    return carla.Transform(carla.Location(x=x, y=y, z=z), carla.Rotation(pitch=pitch, yaw=yaw, roll=roll))


def whole_number(key: str, given: object, *, least: int = 0, most: float = math.inf) -> int:
    if isinstance(given, bool) or not isinstance(given, int) or not least <= given <= most:
        limits = f"from {least}" if most == math.inf else f"from {least} to {most}"
        raise _wrong(key, f"a whole number {limits}", given)
    return given


def positive_number(key: str, given: object, *, most: float = math.inf) -> float:
    value = number(key, given)
    if not 0 < value <= most:
        raise _wrong(key, "above 0" if most == math.inf else f"above 0 and at most {most}", given)
    return value


def number(key: str, given: Any) -> float:
    """Returns a finite number, which may be written as text."""
    try:
        value = float(given)
    except (TypeError, ValueError):
        value = math.nan
    if isinstance(given, bool) or not math.isfinite(value):
        raise _wrong(key, "a number", given)
    return value


def flag(key: str, given: object) -> bool:
    """Returns true or false, which may be written as text."""
    text = str(given).lower()
    if text not in ("true", "false"):
        raise _wrong(key, "true or false", given)
    return text == "true"


def _sensor(key: str, kind: str, attributes: dict[str, Any], timestep_s: float) -> Sensor:
    place = _place(f"{key}.transform", attributes.pop("transform", "0,0,0"))
    period_ticks = 1
    if not readings.FORMATS[kind].is_event:
        # The server would not say which ticks it leaves out. So it leaves out none, and we hold the value.
        period_s = number(f"{key}.sensor_tick", attributes.pop("sensor_tick", 0))
        period_ticks = max(1, math.ceil(round(period_s / timestep_s, 6)))
    if period_ticks > 1 and readings.FORMATS[kind].is_scan:
        raise CannotMakeEnv(
            f"env.kwargs.{key}.sensor_tick may be at most env.kwargs.timestep, since a {kind} gives the "
            "points of each tick. Gather those of several ticks in get_observation()."
        )
    return Sensor(kind, transform(place), attributes, period_ticks)


def _view(key: str, attributes: dict[str, Any]) -> View:
    values: dict[str, Any] = dict(BIRDVIEW_DEFAULTS)
    for name, value in attributes.items():
        values[arguments.known_name(key, str(name), BIRDVIEW_DEFAULTS, f"attribute of {BIRDVIEW}")] = value
    return View(
        size=whole_number(f"{key}.size", values["size"], least=1, most=MAX_BIRDVIEW_PIXELS),
        radius_m=positive_number(f"{key}.radius", values["radius"], most=MAX_BIRDVIEW_RADIUS_M),
    )


def _background(given: dict[str, Any]) -> Background:
    return Background(
        vehicles=whole_number("background_activity.n_vehicles", given["n_vehicles"]),
        walkers=whole_number("background_activity.n_walkers", given["n_walkers"]),
        is_hybrid=flag("background_activity.tm_hybrid_mode", given["tm_hybrid_mode"]),
        seed=whole_number("background_activity.seed", given["seed"] or 0),
    )


def _weathers(given: object) -> list[Any]:
    if given is None:
        return []
    return [_weather(each) for each in (given if isinstance(given, list | tuple) else [given])]


def _weather(given: object) -> Any:
    """Returns the weather of a preset's name, or a clear noon with the parameters of a mapping."""
    kind = carla.WeatherParameters
    if isinstance(given, kind):
        return given
    members = [name for name in dir(kind) if not name.startswith("_")]
    if not isinstance(given, Mapping):
        presets = [name for name in members if name[0].isupper()]
        return getattr(kind, arguments.known_name("weather", str(given), presets, "weather of CARLA's"))
    values = {name: getattr(kind.ClearNoon, name) for name in members if name[0].islower()}
    for name, value in given.items():
        parameter = arguments.known_name("weather", str(name), values, "parameter of the weather")
        values[parameter] = number(f"weather.{name}", value)
    return kind(**values)


def _place(key: str, given: Any) -> list[float]:
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, list | tuple) or len(parts) not in (3, 6):
        raise _wrong(key, PLACE, given)
    return [number(key, part) for part in parts]


def _mapping(key: str, given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise _wrong(key, "a mapping", given)
    return dict(given)


def _wrong(key: str, wanted: str, given: object) -> CannotMakeEnv:
    return CannotMakeEnv(f"env.kwargs.{key} must be {wanted}, and has {given!r:.200}.")
