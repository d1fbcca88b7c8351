"""The form of the variables, meters, actuators and times that a config names."""

import math
from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from harness.envs.simulators import arguments
from harness.envs.simulators.energyplus import clock
from harness.errors import CannotMakeEnv

FORMS = {
    "variables": "{NAME: [VARIABLE, KEY]}",
    "meters": "{NAME: METER}",
    "actuators": "{NAME: {component: TYPE, control: TYPE, key: KEY, range: [LOW, HIGH]}}",
    "run_period": "[06-01,08-31]",
}


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Actuator(_Strict):
    component: str
    control: str
    key: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]  # One action may set several.
    range: tuple[float, float]

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        low, high = self.range
        if not -math.inf < low < high < math.inf:
            raise ValueError("its range must be finite, and rise")
        return self


class Settings(_Strict):
    """The env's arguments that need no file and no simulation to be checked."""

    variables: dict[str, tuple[str, str]]
    meters: dict[str, str]
    actuators: Annotated[dict[str, Actuator], Field(min_length=1)]
    clock: Annotated[list[str], BeforeValidator(_as_list)]
    run_period: tuple[str, str] | None
    episode_days: Annotated[int, Field(gt=0)] | None
    step_minutes: Annotated[int, Field(gt=0)] | None

    @cached_property
    def targets(self) -> list[tuple[str, Actuator, str]]:
        """The name, the actuator and the key of each value that an action sets."""
        return [(name, actuator, key) for name, actuator in self.actuators.items() for key in actuator.key]


def checked(**given: Any) -> Settings:
    try:
        settings = Settings(**given)
    except ValidationError as error:
        problems = [_in_words(each["loc"], each["msg"]) for each in error.errors()]
        raise CannotMakeEnv(" ".join(problems)) from error
    settings.clock = [
        arguments.known_name("clock", name, clock.NAMES, "part of the clock") for name in settings.clock
    ]
    if not (settings.variables or settings.meters):
        raise CannotMakeEnv("There is nothing to observe. Give env.kwargs.variables or env.kwargs.meters.")
    names = Counter([*settings.variables, *settings.meters, *settings.actuators, *clock.NAMES])
    for name, count in names.items():
        if count > 1:
            raise CannotMakeEnv(
                f"{name} names two things among the variables, the meters, the actuators and the clock. "
                "The reward function knows each by its name, so rename one."
            )
    return settings


def _in_words(place: tuple[str | int, ...], problem: str) -> str:
    words = f"env.kwargs.{'.'.join(map(str, place))}: {problem}."
    if place[0] in FORMS:
        words += f" Write {place[0]} as {FORMS[str(place[0])]}."
    return words
