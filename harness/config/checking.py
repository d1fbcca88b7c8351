"""Checks values against a section of the schema, and says in one plain line what is wrong."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from harness.config import hydra_keys, peer_names
from harness.config.values import Section
from harness.errors import Refused

S = TypeVar("S", bound=Section)


class NotThisAgents(Refused):
    """The chosen agent has no such setting. Another agent may have it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def validate_as(kind: type[S], values: Any, prefix: str = "") -> S:
    """`prefix` is where the section stands in a whole config."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A value that may take several forms fails once for each. The form nearest to it gets furthest.
        first = error.errors()[0]
        worst = max(
            (e for e in error.errors() if e["loc"][:3] == first["loc"][:3]), key=lambda e: len(e["loc"])
        )
    path = [str(part) for part in worst["loc"]]
    agent = path.pop(1) if path[:1] == ["agent"] and len(path) > 1 and not prefix else None
    key = prefix + ".".join(
        part for part in path if re.fullmatch(r"[\w.]+", part) and part not in ("int", "float", "bool")
    )
    problem = worst["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if worst["type"] == "extra_forbidden":
        if agent in ("custom", "script"):
            raise NotThisAgents(f"agent={agent} has no setting {key}. Its own go under agent.settings.", key)
        if agent:
            raise NotThisAgents(_unknown_to(agent, key, kind), key)
        raise Refused(unknown_key(key, [prefix + each for each in known_keys(kind)], prefix))
    if worst["type"].startswith("union_tag"):
        raise Refused("agent.name must be that of an agent in conf/agent/.")
    if worst["type"] in ("model_type", "model_attributes_type"):
        problem = "must hold keys of its own"
    if worst["type"] == "missing":
        raise Refused(f"{key} needs a value.")
    if isinstance(worst["input"], dict) and worst["type"] == "value_error" and "." not in key and key:
        raise Refused(f"In {key}, {problem}.")
    raise Refused(f"{key}={str(worst['input'])[:80]}: {problem}." if key else f"In this config, {problem}.")


def known_keys(kind: type[Section]) -> list[str]:
    return list(dict.fromkeys(_keys(kind, "")))


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    for choice in get_args(kind):
        yield from _keys(choice, prefix)
    for name, field in getattr(kind, "model_fields", {}).items():
        yield prefix + name
        yield from _keys(field.annotation, f"{prefix}{name}.")


def unknown_key(key: str, known: list[str], agent_prefix: str = "") -> str:
    if hydra_keys.is_hydras(key):
        return hydra_keys.problem(key)
    return f"There is no setting {key}.{_advice(key, known, agent_prefix or 'agent.')}"


def _unknown_to(agent: str, key: str, config: type[Section]) -> str:
    """No other agent's key is offered."""
    kinds = {
        get_args(each.model_fields["name"].annotation)[0]: each
        for each in get_args(config.model_fields["agent"].annotation)
    }
    known = [each for each in known_keys(config) if not each.startswith("agent.")]
    known += [f"agent.{name}" for name in kinds[agent].model_fields]
    name = key.removeprefix("agent.")
    if owners := [other for other, kind in kinds.items() if name in kind.model_fields]:
        advice = f" It is for agent={', '.join(owners)}."
    elif owners := [
        other
        for other, kind in kinds.items()
        if peer_names.answer(name, [f"agent.{each}" for each in kind.model_fields], "agent.")
    ]:
        advice = f" Only agent={', '.join(owners)} has one like it."
    if (peers := peer_names.answer(name, known, "agent.")) or not owners:
        advice = _advice(key, known, "agent.")
    if agent == "rllib" and not peers:
        advice = " RLlib's own settings go under agent.config."
    return f"agent={agent} has no setting {key}.{advice}"


def _advice(key: str, known: list[str], agent_prefix: str) -> str:
    leaf = key.rpartition(".")[2]
    if ours := peer_names.answer(leaf, known, agent_prefix):
        return f" Use {ours}."
    if leaf in peer_names.NOT_NEEDED:
        return f" Leave it out: {peer_names.NOT_NEEDED[leaf]}."
    same_leaf = [each for each in known if each.endswith(f".{leaf}")]
    section = key.removesuffix(leaf)
    near = difflib.get_close_matches(
        leaf, [each.removeprefix(section) for each in known if each.startswith(section)], 1, 0.75
    )
    close = same_leaf or [section + each for each in near]
    if not any(each.startswith(section) for each in known) or not section:
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.75) or close
    return f" Did you mean {close[0]}?" if close else ""
