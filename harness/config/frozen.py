"""A run's resolved config: its text form, and what may change once the run has started."""

from typing import Any

import yaml

from harness.config import schema
from harness.config.schema import Config
from harness.errors import Refused
from harness.trees import MAX_DEPTH
from harness.units import MIB

MAX_BYTES = MIB

# These change the time that a run takes, or where it ends, and never the weights at a given step.
FREE_TO_CHANGE = (
    "train.steps",
    "train.timeout_s",
    "train.retries",
    "eval.",
    "budget.",
    "checkpoint.",
    "runtime.",
    "env.sidecar",
    "env.network",
    "env.server.memory",
    "env.timeout_s",
    "env.start_timeout_s",
    "env.max_rebuild_steps",
    "run.path_limit",
)


def dump(config: Config) -> bytes:
    return yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True, encoding="utf-8")


def parse(content: bytes) -> Config:
    if len(content) > MAX_BYTES:
        raise Refused("It is larger than 1 MiB.")
    try:
        depth = 0
        for event in yaml.parse(content):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise Refused(f"It has an alias, or more than {MAX_DEPTH} levels of nesting.")
        return schema.validate(yaml.safe_load(content))
    except (yaml.YAMLError, ValueError) as error:
        raise Refused(" ".join(str(error).replace('in "<byte string>", ', "at ").split())) from error


def require_same_result(frozen: Config, wanted: Config, source: str) -> None:
    before, after = _flatten(frozen.plain()), _flatten(wanted.plain())
    changes = [
        f"{key} from {before.get(key, 'unset')} to {after.get(key, 'unset')}"
        for key in before | after
        if before.get(key, ...) != after.get(key, ...) and not key.startswith(FREE_TO_CHANGE)
    ]
    if changes:
        free = ", ".join(f"{key}*" if key.endswith(".") else key for key in FREE_TO_CHANGE)
        raise Refused(
            f"{source} changes {', '.join(changes)}, which would make this another run. "
            f"Start a new one for that. A resumed run may change: {free}."
        )


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
