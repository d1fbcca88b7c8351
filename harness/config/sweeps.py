"""The settings of a whole sweep, which no job's own config holds. Their defaults are in conf/config.yaml."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from harness.config.facts import Fact
from harness.config.values import Amount, Auto, Count, Positive, Section, Size, Text

MAX_JOBS = 10_000


class SweepConfig(Section):
    memory: Annotated[Auto[Size], Fact.TEXT]
    cpus: Auto[Amount]
    address: Annotated[Text | None, Fact.VERBATIM]


class Dimension(Section):
    """One key's range: `choices`, or `low` and `high`. If both ends are whole numbers, so is every value."""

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
    """Turns `agent: {lr: ...}` into `agent.lr: ...`."""
    if not isinstance(space, dict):
        return space
    flat: dict[str, Any] = {}
    for key, value in space.items():
        is_section = isinstance(value, dict) and value and not {"low", "high", "choices"} & set(value)
        if is_section:
            flat |= _dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class Space(Section):
    space: Annotated[dict[str, Dimension], BeforeValidator(_dotted), Field(min_length=1, max_length=64)]


class SearchConfig(Section):
    # It is a `Space`'s value, a YAML file that holds one, or None for the default.
    space: Annotated[JsonValue, Fact.VERBATIM, Fact.OPEN]
    trials: Annotated[Positive, Field(le=MAX_JOBS)]
    metric: Annotated[Text, Fact.TEXT]
    episodes: Annotated[Positive, Field(le=100_000)]
    mode: Literal["max", "min"]
    grace_steps: Auto[Positive]
    reduction: Annotated[Amount, Field(ge=1.5)]
    seed: Annotated[Count, Field(lt=2**31)]


class SweepSettings(Section):
    sweep: SweepConfig
    search: SearchConfig
