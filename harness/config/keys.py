"""Answers questions about keys from the facts on their fields. A key is dotted, as `train.steps` is."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from pydantic.fields import FieldInfo

from harness.config import facts
from harness.config.facts import Fact
from harness.config.problems import Problems
from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.util import paths

# It chooses the agent's section, so neither a fork nor a search can change it.
AGENT_KIND = "agent.name"


@cache
def known() -> list[str]:
    """Returns every key and section of a run or a sweep, for any agent."""
    return list(dict.fromkeys(key for key, _ in _fields()))


@cache
def having(fact: Fact) -> tuple[str, ...]:
    """Returns the keys and sections whose own fields have the fact."""
    return tuple(dict.fromkeys(key for key, field in _fields() if fact in field.metadata))


def has(key: str, fact: Fact) -> bool:
    """Says whether the key has the fact, or lies within a key or a section that has it."""
    return any(is_within(key, other) for other in having(fact))


def is_within(key: str, other: str) -> bool:
    return key == other or key.startswith(f"{other}.")


def patterns(fact: Fact) -> list[str]:
    """Returns the keys that have the fact as a message shows them, with `budget.*` for a whole section."""
    sections = {key.rpartition(".")[0] for key in known()}.union(having(Fact.OPEN))
    return [f"{key}.*" if key in sections else key for key in having(fact)]


def resume_may_change(key: str) -> bool:
    return has(key, Fact.RESUMABLE)


def fork_may_change(key: str) -> bool:
    return key != AGENT_KIND and not has(key, Fact.FIXED_IN_FORK)


def search_may_vary(key: str) -> bool:
    return key != AGENT_KIND and any(fnmatchcase(key, each) for each in patterns(Fact.SEARCHABLE))


def probed_settings(config: Config) -> dict[str, Any]:
    """Returns the config's plain values, without those that cannot move what the probe measures."""
    return _without(config.plain(), having(Fact.SAME_FOOTPRINT))


def refuse_urls(config: Config) -> None:
    """Raises Refused if a key that takes a path has a URL."""
    found = Problems()
    for key in having(Fact.PATH):
        value: Any = config
        for name in key.split("."):
            value = getattr(value, name, None)
        for path in value if isinstance(value, list) else [value]:
            if path:
                with found.noted():
                    paths.refuse_url(path, key)
    found.refuse()


def _fields() -> Iterator[tuple[str, FieldInfo]]:
    yield from facts.fields(Config)
    yield from facts.fields(SweepSettings)


def _without(values: dict[str, Any], dropped: tuple[str, ...], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        key = prefix + name
        if key not in dropped:
            kept[name] = _without(value, dropped, f"{key}.") if isinstance(value, dict) else value
    return kept
