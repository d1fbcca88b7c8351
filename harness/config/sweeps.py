"""The settings of a whole sweep, which no job's own config holds. Their defaults are in conf/config.yaml."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from harness.config.values import Amount, Auto, Count, Positive, Section, Size, Text

MAX_JOBS = 10_000


class SweepConfig(Section):
    memory: Auto[Size]
    cpus: Auto[Amount]
    address: Text | None


class Dimension(Section):
    """Either `choices`, or `low` and `high`. If both ends are whole numbers, so is every value."""

    choices: Annotated[list[JsonValue], Field(min_length=1)] | None = None
    low: int | float | None = None
    high: int | float | None = None
    log: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        return {"choices": given} if isinstance(given, list) else given

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.choices and self.low is None and self.high is None:
            return self
        if self.choices or self.low is None or self.high is None:
            raise ValueError("must be a list of choices, or {low: ..., high: ...}")
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 on a log scale")
        return self

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def extremes(self) -> list[JsonValue]:
        return self.choices or [self.low, self.high]


def _dotted(space: Any, prefix: str = "") -> Any:
    """`agent: {lr: ...}` and `agent.lr: ...` are the same."""
    if not isinstance(space, dict):
        return space
    flat: dict[str, Any] = {}
    for key, value in space.items():
        is_section = isinstance(value, dict) and value and not {"low", "high", "choices"} & set(value)
        flat |= _dotted(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


class Space(Section):
    space: Annotated[dict[str, Dimension], BeforeValidator(_dotted), Field(min_length=1, max_length=64)]


class SearchConfig(Section):
    space: JsonValue  # a `Space`'s, a YAML file that holds one, or None for the default
    trials: Annotated[Positive, Field(le=MAX_JOBS)]
    metric: Text
    episodes: Annotated[Positive, Field(le=100_000)] = 20
    mode: Literal["max", "min"]
    grace_steps: Auto[Positive]
    reduction: Annotated[Amount, Field(ge=1.5)]
    seed: Annotated[Count, Field(lt=2**31)]


class SweepSettings(Section):
    sweep: SweepConfig
    search: SearchConfig
