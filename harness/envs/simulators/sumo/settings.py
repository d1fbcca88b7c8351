"""Checks the `env.kwargs` of env=sumo, and turns them into SUMO's options."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from harness.envs.simulators import arguments
from harness.envs.simulators.sumo import packages
from harness.envs.simulators.sumo.timing import TimedObservation
from harness.errors import CannotMakeEnv

# What the arguments of sumo-rl's own env are called here.
SUMO_RL_NAMES = {
    "net_file": "net",
    "route_file": "routes",
    "reward_fn": "reward",
    "num_seconds": "episode_seconds",
    "begin_time": "start_seconds",
    "delta_time": "step_seconds",
    "yellow_time": "yellow_seconds",
    "min_green": "min_green_seconds",
    "max_green": "max_green_seconds",
    "fixed_ts": "own_program",
    "sumo_warnings": "warnings",
    "additional_sumo_cmd": "options",
}
# Those with which sumo-rl runs SUMO, unless `options` has them.
DEFAULT_OPTIONS = {"--max-depart-delay": "-1", "--waiting-time-memory": "1000", "--time-to-teleport": "-1"}


class Settings(BaseModel):
    """conf/env/sumo.yaml says what each means."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    net: Any = "single-intersection/single-intersection.net.xml"
    routes: Any = "single-intersection/single-intersection.rou.xml"
    additional: Any = ()
    light: str | None = None
    reward: Any = "queue"
    observation_class: Any = None
    start_seconds: NonNegativeInt = 0
    episode_seconds: PositiveInt = 1000
    step_seconds: PositiveInt = 5
    yellow_seconds: PositiveInt = 2
    min_green_seconds: NonNegativeInt = 5
    max_green_seconds: PositiveInt | None = None
    own_program: bool = False
    options: list[str] = []
    warnings: bool = False

    def sumo_options(self) -> list[str]:
        """Returns the options of SUMO, but for the seed. It refuses a file that is not there."""
        options = ["--net-file", _file("net", self.net, "*.net.xml"), "--begin", str(self.start_seconds)]
        if not self.routes:
            raise CannotMakeEnv("env.kwargs.routes names no file, so there would be no traffic.")
        options += ["--route-files", _files("routes", self.routes, "*.rou.xml")]
        if self.additional:
            options += ["--additional-files", _files("additional", self.additional, "*.add.xml")]
        defaults = DEFAULT_OPTIONS | {"--no-step-log": "true", "--no-warnings": str(not self.warnings)}
        given = {option.partition("=")[0] for option in self.options}
        options += [f"{name}={value}" for name, value in defaults.items() if name not in given]
        return options + self.options

    def reward_function(self) -> Callable[[Any], float]:
        if not isinstance(self.reward, str) or ":" in self.reward:
            return arguments.function("reward", self.reward)
        known = packages.sumo_rl().TrafficSignal.reward_fns
        what = "reward of sumo-rl, and no module:function"
        return known[arguments.known_name("reward", self.reward, known, what)]

    def observer(self) -> Callable[[Any], Any]:
        """Returns the class of the observation function."""
        if self.observation_class is None:
            return TimedObservation
        found = arguments.function("observation_class", self.observation_class)
        if not hasattr(found, "observation_space"):
            raise CannotMakeEnv(
                f"env.kwargs.observation_class names {self.observation_class}, which has no "
                "observation_space(). It must be a class like sumo-rl's ObservationFunction."
            )
        return found


def checked(given: dict[str, Any]) -> Settings:
    """Returns the settings. It refuses wrong names and values, and timings that do not go together."""
    problems = [_unknown(name) for name in given if name not in Settings.model_fields]
    try:
        settings = Settings(**given)
        problems += _conflicts(settings)
    except ValidationError as error:
        for each in error.errors():
            problems.append(f"env.kwargs.{each['loc'][0]} is {each['input']!r:.80}. {each['msg']}.")
    if problems:
        raise CannotMakeEnv(" ".join(problems))
    return settings


def _unknown(name: str) -> str:
    if name in SUMO_RL_NAMES:
        return f"sumo-rl's {name} is env.kwargs.{SUMO_RL_NAMES[name]} here."
    option = "--" + name.replace("_", "-")
    if option in DEFAULT_OPTIONS:
        return f"sumo-rl's {name} is an option of SUMO here: env.kwargs.options=[{option},VALUE]."
    nearest = ", ".join(arguments.nearest(name, Settings.model_fields))
    return f"env=sumo has no env.kwargs.{name}. The nearest are: {nearest}."


def _conflicts(settings: Settings) -> list[str]:
    problems = []
    step_s = settings.step_seconds
    yellow_s = settings.yellow_seconds
    if step_s <= yellow_s:
        problems.append(f"env.kwargs.step_seconds={step_s} must be longer than yellow_seconds={yellow_s}.")
    if settings.max_green_seconds:
        shortest_phase_s = math.ceil((yellow_s + settings.min_green_seconds) / step_s) * step_s
        if settings.max_green_seconds < shortest_phase_s:
            problems.append(
                f"env.kwargs.max_green_seconds must be at least {shortest_phase_s}, which is yellow_seconds "
                "and min_green_seconds in whole steps."
            )
        if settings.own_program:
            problems.append("env.kwargs.max_green_seconds cannot be kept with own_program=true.")
    return problems


def _files(key: str, given: object, pattern: str) -> str:
    """Returns one file or several as SUMO takes them."""
    names = given if isinstance(given, list | tuple) else [given]
    return ",".join(_file(key, name, pattern) for name in names)


def _file(key: str, given: object, pattern: str) -> str:
    path: Path = arguments.file(key, given, packages.examples(pattern))
    if "," in str(path):
        raise CannotMakeEnv(f"env.kwargs.{key} leads to {path}, and SUMO reads no path with a comma.")
    return str(path)
