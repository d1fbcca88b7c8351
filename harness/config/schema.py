"""What a config may hold. The defaults and their meanings are in conf/."""

import difflib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
)

from harness.errors import Refused
from harness.units import exact_bytes, parse_bytes

T = TypeVar("T")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _read_auto(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    return None if value is None or str(value).strip().lower() == "auto" else read(value)


def _only(supported: int) -> AfterValidator:
    def check(value: int) -> int:
        if value != supported:
            raise ValueError(f"this release supports only {supported}")
        return value

    return AfterValidator(check)


Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_not_a_flag)]
Positive = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_not_a_flag)]
Capacity = Annotated[Positive, Field(le=10**9)]
Amount = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
Size = Annotated[int, Field(ge=1, le=2**60), BeforeValidator(parse_bytes), PlainSerializer(exact_bytes)]
Text = Annotated[str, Field(min_length=1)]
# None, until the planner has chosen a value.
Auto = Annotated[T | None, WrapValidator(_read_auto), WrapSerializer(lambda value, write: write(value))]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class DqnConfig(Section):
    name: Literal["dqn"]
    lr: Amount
    gamma: Share
    batch_size: Annotated[Positive, Field(le=2**20)]
    learning_starts: Count
    update_every_steps: Positive
    target_every_steps: Positive
    grad_clip: Amount
    double: bool
    dueling: bool
    n_step: Annotated[Positive, Field(le=100)]
    prioritized: bool
    priority_alpha: Share
    priority_beta: Share
    epsilon_start: Share
    epsilon_end: Share
    epsilon_steps: Positive
    hidden: Annotated[list[Positive], Field(min_length=1)]
    conv: Annotated[list[tuple[Positive, Positive, Positive]], Field(min_length=1)]
    conv_hidden: Positive
    max_capacity: Capacity


class EnvConfig(Section):
    id: Text
    kwargs: dict[str, JsonValue]
    code: Text | None
    frame_stack: Annotated[Positive, Field(le=64)]
    sidecar: bool
    network: bool
    timeout_s: Amount
    start_timeout_s: Amount
    max_rebuild_steps: Count
    carry_state: bool


class BudgetConfig(Section):
    memory: Auto[Size]
    sim_memory: Auto[Size]
    disk: Auto[Size]
    cpus: Auto[Annotated[Amount, Field(ge=0.01)]]
    gpus: Annotated[Count, _only(0)]


class RuntimeConfig(Section):
    kind: Literal["auto", "docker", "local"]
    base_image: Text


class TrainConfig(Section):
    steps: Positive
    envs: Annotated[Positive, Field(le=256)]
    runners: Annotated[Count, _only(0)]
    threads: Annotated[Positive, Field(le=1024)]
    log_every_steps: Positive
    timeout_s: Annotated[Amount, Field(ge=1)]
    retries: Positive

    @property
    def banks(self) -> int:
        """How many processes hold envs."""
        return max(1, self.runners)

    @property
    def total_envs(self) -> int:
        return self.envs * self.banks


class ReplayConfig(Section):
    capacity: Auto[Capacity]


class CheckpointConfig(Section):
    every_steps: Positive
    keep: Positive


class RunConfig(Section):
    root: Auto[Text]
    name: Auto[Text]
    path_limit: Auto[Positive]


class Config(Section):
    agent: DqnConfig
    env: EnvConfig
    budget: BudgetConfig
    runtime: RuntimeConfig
    seed: Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_not_a_flag)]
    train: TrainConfig
    replay: ReplayConfig
    checkpoint: CheckpointConfig
    run: RunConfig

    @property
    def capacity(self) -> int:
        assert self.replay.capacity, "The planner has not yet chosen a capacity."
        return self.replay.capacity

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def but(self, **sections: dict[str, Any]) -> "Config":
        """A copy with some values replaced, as in `config.but(train={"steps": 10})`."""
        changed = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=changed)


def validate(values: Any) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
    key = ".".join(map(str, first["loc"])) or "The config"
    if first["type"] == "extra_forbidden":
        raise Refused(unknown_key(key))
    if first["type"] == "missing":
        raise Refused(f"{key} needs a value.")
    problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
    raise Refused(f"{key}={str(first['input'])[:80]}: {problem}.")


def known_keys() -> list[str]:
    found = []
    for name, field in Config.model_fields.items():
        found += [name, *(f"{name}.{key}" for key in getattr(field.annotation, "model_fields", ()))]
    return found


def unknown_key(key: str) -> str:
    same_leaf = [known for known in known_keys() if known.endswith(f".{key.rpartition('.')[2]}")]
    close = difflib.get_close_matches(key, known_keys(), n=1, cutoff=0.75) or same_leaf
    return f"There is no setting {key}." + (f" Did you mean {close[0]}?" if close else "")
