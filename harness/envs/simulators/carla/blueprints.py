"""Finds the server's blueprints, and refuses a name or a value that they do not have."""

from fnmatch import fnmatchcase
from typing import Any

import carla

from harness.envs.simulators import arguments
from harness.envs.simulators.carla import scene


def names(library: Any, pattern: str) -> list[str]:
    """Returns the names that fit a pattern, sorted, since the library's own order is not fixed."""
    return sorted(blueprint.id for blueprint in library.filter(pattern))


def hero(library: Any, given: str) -> Any:
    """Returns the hero's blueprint: that of a name, or the first that fits a pattern."""
    vehicles = names(library, "vehicle.*")
    fitting = [name for name in vehicles if fnmatchcase(name, given)]
    if not fitting:
        fitting = [arguments.known_name("hero.blueprint", given, vehicles, "vehicle of this CARLA")]
    blueprint = library.find(fitting[0])
    blueprint.set_attribute("role_name", "hero")  # The traffic manager and large maps look for this name.
    return blueprint


def sensor(library: Any, name: str, wanted: scene.Sensor) -> Any:
    """Returns a sensor's blueprint, with its attributes set."""
    key = f"hero.sensors.{name}"
    kind = arguments.known_name(
        f"{key}.type", wanted.type, names(library, "sensor.*"), "sensor of this CARLA"
    )
    blueprint = library.find(kind)
    types = {attribute.id: attribute.type for attribute in blueprint if attribute.is_modifiable}
    for given, value in wanted.attributes.items():
        attribute = arguments.known_name(key, str(given), types, f"attribute of {kind}")
        blueprint.set_attribute(attribute, _text(f"{key}.{given}", types[attribute], value))
    return blueprint


def _text(key: str, kind: Any, value: Any) -> str:
    """Returns a value as CARLA takes it. CARLA itself would read a text that is no number as 0."""
    if kind == carla.ActorAttributeType.Bool:
        return str(scene.flag(key, value)).lower()
    if kind == carla.ActorAttributeType.Float:
        return str(scene.number(key, value))
    if kind == carla.ActorAttributeType.Int:
        number = scene.number(key, value)
        return str(scene.whole_number(key, int(number) if number.is_integer() else number))
    return str(value)
