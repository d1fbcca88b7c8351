"""Checks the handles that a simulation gives, and refuses a wrong name with the nearest right ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

from harness.envs.simulators import arguments
from harness.envs.simulators.energyplus.child import NO_HANDLE
from harness.envs.simulators.energyplus.settings import Actuator, Settings
from harness.errors import CannotMakeEnv

# For a variable's name: what a simulation gives that asks for all of its keys, and its list of variables.
Survey = Callable[[str], tuple[dict[str, Any], str]]


class Point(NamedTuple):
    """Something that EnergyPlus lets a program read or set."""

    kind: str
    name: str
    control: str
    key: str


def wanted(settings: Settings) -> dict[str, Any]:
    """Returns what a simulation must find handles for."""
    return {
        "variables": list(settings.variables.values()),
        "meters": list(settings.meters.values()),
        "actuators": [(actuator.component, actuator.control, key) for _, actuator, key in settings.targets],
    }


def checked(settings: Settings, given: dict[str, Any], survey: Survey) -> dict[str, list[int]]:
    """Returns the handles to use, of those that a simulation has `given`."""
    for (label, (name, key)), handle in zip(settings.variables.items(), given["variables"], strict=True):
        if handle == NO_HANDLE:
            _refuse_variable(f"variables.{label}", name, key, *survey(name))
    for (label, actuator, key), handle in zip(settings.targets, given["actuators"], strict=True):
        if handle == NO_HANDLE:
            _refuse_actuator(f"actuators.{label}", actuator, key, _points(given, "Actuator"))
    meters = []
    for (label, name), handle in zip(settings.meters.items(), given["meters"], strict=True):
        meters.append(_meter(f"meters.{label}", name, given) if handle == NO_HANDLE else handle)
    return {"variables": given["variables"], "meters": meters, "actuators": given["actuators"]}


def _meter(setting: str, name: str, given: dict[str, Any]) -> int:
    """Returns a meter's place in the list, which is its handle. EnergyPlus gives none for place 0."""
    names = [each.key for each in _points(given, "OutputMeter")]
    return names.index(arguments.known_name(setting, name, names, "meter of the building"))


def _refuse_variable(setting: str, name: str, key: str, given: dict[str, Any], listing: str) -> None:
    names = {line.split(",", 2)[-1].rpartition(" [")[0] for line in listing.splitlines()[2:]}
    name = arguments.known_name(setting, name, names, "output variable of the building")
    keys = [each.key for each in _points(given, "OutputVariable") if each.name == name]
    arguments.known_name(setting, key, keys, f"key of {name}")
    raise CannotMakeEnv(f"env.kwargs.{setting}: EnergyPlus lists {name} of {key}, and gives no handle on it.")


def _refuse_actuator(setting: str, actuator: Actuator, key: str, found: list[Point]) -> None:
    components = {each.name for each in found}
    component = arguments.known_name(setting, actuator.component, components, "actuated component type")
    found = [each for each in found if each.name == component]
    controls = {each.control for each in found}
    control = arguments.known_name(setting, actuator.control, controls, f"control type of {component}")
    keys = {each.key for each in found if each.control == control}
    arguments.known_name(setting, key, keys, f"key of {component}")
    raise CannotMakeEnv(f"env.kwargs.{setting}: EnergyPlus lists {key}, and gives no handle on it.")


def _points(given: dict[str, Any], kind: str) -> list[Point]:
    return [point for point in map(Point._make, given["points"]) if point.kind == kind]
