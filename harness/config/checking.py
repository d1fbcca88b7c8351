"""Checks values against a section of the schema, and says in one plain line what is wrong."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from harness.config.values import Section
from harness.errors import Refused

S = TypeVar("S", bound=Section)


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
        known = [prefix + each for each in known_keys(kind)]
        if agent in ("custom", "script"):
            raise Refused(f"agent={agent} has no setting {key}. Its own go under agent.settings.")
        raise Refused(f"agent={agent} has no setting {key}." if key in known else unknown_key(key, known))
    if worst["type"].startswith("union_tag"):
        raise Refused("agent.name must be that of an agent in conf/agent/.")
    if worst["type"] in ("model_type", "model_attributes_type"):
        problem = "must hold keys of its own"
    if worst["type"] == "missing":
        raise Refused(f"{key} needs a value.")
    raise Refused(f"{key}={str(worst['input'])[:80]}: {problem}." if key else f"In this config, {problem}.")


def known_keys(kind: type[Section]) -> list[str]:
    return list(dict.fromkeys(_keys(kind, "")))


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    for choice in get_args(kind):
        yield from _keys(choice, prefix)
    for name, field in getattr(kind, "model_fields", {}).items():
        yield prefix + name
        yield from _keys(field.annotation, f"{prefix}{name}.")


def unknown_key(key: str, known: list[str]) -> str:
    same_leaf = [each for each in known if each.endswith(f".{key.rpartition('.')[2]}")]
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.75) or same_leaf
    return f"There is no setting {key}." + (f" Did you mean {close[0]}?" if close else "")
