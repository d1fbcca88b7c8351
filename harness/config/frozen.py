"""A run's resolved config: its text form, and what may change once the run has started."""

from typing import Any

import yaml

from harness.config import files, keys, schema
from harness.config.facts import Fact
from harness.config.schema import Config
from harness.errors import Refused


def dump(config: Config) -> bytes:
    return yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True, encoding="utf-8")


def parse(content: bytes) -> Config:
    """Reads what `dump` gave. A stored file may be older, and is read by `storage.configs.parse`."""
    return schema.validate(files.load(content))


def differences(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    """Returns each key whose value is not the same, with both values."""
    before = flatten(first.plain())
    after = flatten(second.plain())
    return {
        key: (before.get(key, "unset"), after.get(key, "unset"))
        for key in before | after
        if key not in before or key not in after or before[key] != after[key]
    }


def differences_in_result(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    """Returns those differences that make the second config another run."""
    found = differences(first, second)
    if not second.env.requirements:  # A run may go on without requirements that cannot be installed.
        found.pop("env.requirements", None)
    return {key: values for key, values in found.items() if not keys.resume_may_change(key)}


def require_same_result(frozen: Config, wanted: Config, source: str) -> None:
    """Raises Refused if `wanted` would be another run. `source` names what asked for it."""
    found = differences_in_result(frozen, wanted)
    changes = [f"{key} from {before} to {after}" for key, (before, after) in found.items()]
    if changes:
        free = ", ".join(keys.patterns(Fact.RESUMABLE))
        raise Refused(
            f"{source} changes {', '.join(changes)}, which would make this another run. "
            f"Start a new one for that, or a fork. A resumed run may change: {free}."
        )


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
