"""The kinds of value that a setting can have."""

from itertools import pairwise
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
    model_validator,
)

from harness.config import spelling
from harness.util.units import exact_bytes, parse_bytes, parse_duration, show_duration

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _ignore_letter_case(cls, values: Any) -> Any:
        return spelling.with_listed_choices(cls, values)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _read_auto(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    if value is None or (isinstance(value, str) and value.lower() == "auto"):
        return None
    try:
        return read(value)
    except ValidationError as error:
        if error.errors()[0]["type"] == "bool_parsing":
            raise ValueError("must be true, false or auto") from error
        raise


def _none_if_off(value: Any) -> Any:
    is_off = value is False or (isinstance(value, str) and value.lower() in ("none", "off"))
    return None if is_off else value


def _rising(schedule: Any) -> Any:
    if isinstance(schedule, list) and any(a >= b for (a, _), (b, _) in pairwise(schedule)):
        raise ValueError("a schedule's steps must rise, as in [[0, 1.0], [5000, 0.1]]")
    return schedule


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) or (isinstance(value, dict) and value) else value


Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_not_a_flag)]
Positive = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_not_a_flag)]
Capacity = Annotated[Positive, Field(le=10**9)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Amount = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Weight = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
Size = Annotated[int, Field(ge=1, le=2**60), BeforeValidator(parse_bytes), PlainSerializer(exact_bytes)]
Duration = Annotated[
    float, Field(ge=1, lt=1e9), BeforeValidator(parse_duration), PlainSerializer(show_duration)
]
Text = Annotated[str, Field(min_length=1)]
# A single text stands for a list of one.
Several = Annotated[list[T], BeforeValidator(_as_list)]
# null, none, off and false all turn it off.
Option = Annotated[T | None, BeforeValidator(_none_if_off)]
# None, until the planner has chosen a value.
Auto = Annotated[T | None, WrapValidator(_read_auto), WrapSerializer(lambda value, write: write(value))]
# A number, or [step, value] points that are joined by straight lines.
Schedule = Annotated[T | Annotated[list[tuple[Count, Weight]], Field(min_length=1)], AfterValidator(_rising)]


def value_at(schedule: float | list[tuple[int, float]], step: int) -> float:
    """Returns a schedule's value, which is flat before its first point and after its last."""
    if not isinstance(schedule, list):
        return schedule
    for (start, first), (end, last) in pairwise(schedule):
        if step < end:
            return first + (last - first) * max(0, step - start) / (end - start)
    return schedule[-1][1]


def due(steps: range, every_steps: int) -> int:
    """Returns how many multiples of `every_steps` are among the steps."""
    return (steps.stop - 1) // every_steps - (steps.start - 1) // every_steps


def next_due(step: int, every_steps: int) -> int:
    """Returns the first multiple of `every_steps` after this step."""
    return step - step % every_steps + every_steps
