"""A run's resolved config: its text form, and what may change once the run has started."""

from typing import Any

import yaml

from harness.config import files, schema
from harness.config.schema import Config
from harness.errors import Refused

# These change the time that a run takes, or where it ends, and never the weights at a given step.
FREE_TO_CHANGE = (
    "agent.label",
    "train.steps",
    "train.timeout_s",
    "train.retries",
    "train.time_limit",
    "eval.",
    "budget.",
    "checkpoint.",
    "record.",
    "runtime.",
    "launcher.",
    "track.",
    "env.sidecar",
    "env.network",
    "env.server.memory",
    "env.timeout_s",
    "env.start_timeout_s",
    "env.max_rebuild_steps",
    "env.isolate",
    "env.ignore_state",
    "env.include",
    "env.not_secret",
    "env.skip_failing_episodes",
    "run.path_limit",
    "run.if_exists",
)


def dump(config: Config) -> bytes:
    return yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True, encoding="utf-8")


def parse(content: bytes) -> Config:
    return schema.validate(files.load(content))


def differences(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    """Each key whose value is not the same, with both values."""
    before, after = flatten(first.plain()), flatten(second.plain())
    return {
        key: (before.get(key, "unset"), after.get(key, "unset"))
        for key in before | after
        if before.get(key, ...) != after.get(key, ...)
    }


def differences_in_result(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    """Those differences that make the second another run."""
    found = differences(first, second)
    if not second.env.requirements:  # A run may go on without requirements that cannot be installed.
        found.pop("env.requirements", None)
    return {key: values for key, values in found.items() if not key.startswith(FREE_TO_CHANGE)}


def require_same_result(frozen: Config, wanted: Config, source: str) -> None:
    found = differences_in_result(frozen, wanted)
    changes = [f"{key} from {before} to {after}" for key, (before, after) in found.items()]
    if changes:
        free = ", ".join(f"{key}*" if key.endswith(".") else key for key in FREE_TO_CHANGE)
        raise Refused(
            f"{source} changes {', '.join(changes)}, which would make this another run. "
            f"Start a new one for that, or a fork. A resumed run may change: {free}."
        )


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
