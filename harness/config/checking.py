"""Checks values against a section of the schema, and says in one plain line each what is wrong."""

import copy
import difflib
import re
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.config import defaults, facts, hydra_keys, peer_names
from harness.config.agents import KINDS
from harness.config.folders import GROUPS
from harness.config.problems import NotThisAgents, Problems
from harness.config.values import Section
from harness.errors import Refused

S = TypeVar("S", bound=Section)


def validate_as(kind: type[S], values: Any, prefix: str = "") -> S:
    """Returns the checked section, or raises Refused. `prefix` is where it stands in a whole config."""
    found = Problems()
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        found.add(_refusal(failure, kind, prefix) for failure in _one_for_each_key(error, kind).values())
    raise found.refusal()


def validate_the_rest(kind: type[S], values: Any, found: Problems) -> S:
    """Notes each bad value of a whole config, and returns the config with defaults in their places.

    Checks across keys can then go on with that. Where no default would do, this raises Refused.
    """
    replaced: set[str] = set()
    while True:
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            failures = _one_for_each_key(error, kind)
        found.add(_refusal(failure, kind, "") for failure in failures.values())
        places = {".".join(key.split(".")[:2]) for key in failures}
        if places & {"", "agent", *replaced}:
            raise found.refusal()
        found.doubt(places)
        replaced |= places
        values = _with_defaults(values, places)


def known_keys(kind: type[Section]) -> list[str]:
    return list(dict.fromkeys(key for key, _ in facts.fields(kind)))


def unknown_key(key: str, known: list[str], agent_prefix: str = "") -> str:
    """Returns the message for a key that does not exist, with the one that was probably meant."""
    if hydra_keys.is_hydras(key):
        return hydra_keys.problem(key)
    return f"There is no setting {key}.{_advice(key, known, agent_prefix or 'agent.')}"


def _with_defaults(values: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    """Returns the values with the default at each of these keys or sections. One with none is dropped."""
    values = {name: copy.copy(section) for name, section in values.items()}
    agent = values.get("agent")
    agent_name = agent.get("name") if isinstance(agent, dict) else None
    for key in sorted(keys, reverse=True):  # A section comes after its keys.
        section, _, name = key.partition(".")
        usual = defaults.of_section(section, agent_name)
        if not name and usual == {}:
            values.pop(section, None)
        elif not name:
            values[section] = usual
        elif isinstance(values.get(section), dict):
            values[section].pop(name, None)
            if name in usual:
                values[section][name] = usual[name]
    return values


def _one_for_each_key(error: ValidationError, kind: type[Section]) -> dict[str, ErrorDetails]:
    """Picks the form that got furthest, since a value that may take several forms fails once for each."""
    known = set(known_keys(kind))
    picked: dict[str, ErrorDetails] = {}
    for failure in error.errors():
        path, _ = _path(failure, kind)
        while path and failure["type"] != "extra_forbidden" and ".".join(path) not in known:
            path.pop()
        key = ".".join(path)
        if key not in picked or len(failure["loc"]) > len(picked[key]["loc"]):
            picked[key] = failure
    return picked


def _path(failure: ErrorDetails, kind: type[Section]) -> tuple[list[str], str | None]:
    """Returns where a failure is. Pydantic puts the agent's name into that, so this is returned apart."""
    path = [str(part) for part in failure["loc"]]
    field = kind.model_fields.get("agent")
    if field and field.discriminator and len(path) > 1 and path[0] == "agent":
        return [path[0], *path[2:]], path[1]
    return path, None


def _refusal(failure: ErrorDetails, kind: type[Section], prefix: str) -> Refused:
    path, agent = _path(failure, kind)
    names = [part for part in path if re.fullmatch(r"[\w.]+", part) and part not in ("int", "float", "bool")]
    key = prefix + ".".join(names)

    if failure["type"] == "extra_forbidden":
        if agent in ("custom", "script"):
            return NotThisAgents(f"agent={agent} has no setting {key}. Its own go under agent.settings.", key)
        if agent:
            return NotThisAgents(_unknown_to(agent, key, kind), key)
        return Refused(unknown_key(key, [prefix + each for each in known_keys(kind)], prefix))
    if failure["type"].startswith("union_tag"):
        return Refused("agent.name must be that of an agent in conf/agent/.")
    if failure["type"] == "missing":
        return Refused(f"{key} needs a value.")

    problem = failure["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if failure["type"] in ("model_type", "model_attributes_type"):
        problem = "must hold keys of its own"
        if key in GROUPS:
            problem = _how_to_choose(key, failure["input"])
    if not key:
        return Refused(f"In this config, {problem}.")
    if isinstance(failure["input"], dict) and failure["type"] == "value_error" and "." not in key:
        return Refused(f"In {key}, {problem}.")
    return Refused(f"{key}={str(failure['input'])[:80]}: {problem}.")


def _how_to_choose(group: str, given: Any) -> str:
    """Returns the advice for a file that has a name where a group's keys belong."""
    name = given if isinstance(given, str) and re.fullmatch(r"[\w./-]{1,80}", given) else "NAME"
    return (
        f"{group} is a config group. In an experiment file, write `defaults: [override /{group}: {name}]` "
        f"in its place. Or add {group}={name} to the command, and leave it out of the file"
    )


def _unknown_to(agent: str, key: str, config: type[Section]) -> str:
    """Returns the message for a key that this agent lacks. It offers no other agent's key in its place."""
    keys_by_agent = {other: [f"agent.{name}" for name in kind.model_fields] for other, kind in KINDS.items()}
    known = [each for each in known_keys(config) if not each.startswith("agent.")] + keys_by_agent[agent]
    name = key.removeprefix("agent.")
    owners = [other for other, own in keys_by_agent.items() if key in own]
    similar = [other for other, own in keys_by_agent.items() if peer_names.answer(name, own, "agent.")]

    if peer_names.answer(name, known, "agent."):
        advice = _advice(key, known, "agent.")
    elif agent == "rllib":
        advice = " RLlib's own settings go under agent.config."
    elif owners:
        advice = f" It is for agent={', '.join(owners)}."
    elif similar:
        advice = f" Only agent={', '.join(similar)} has one like it."
    else:
        advice = _advice(key, known, "agent.")
    return f"agent={agent} has no setting {key}.{advice}"


def _advice(key: str, known: list[str], agent_prefix: str) -> str:
    leaf = key.rpartition(".")[2]
    ours = peer_names.answer(leaf, known, agent_prefix)
    if ours:
        return f" Use {ours}."
    if leaf in peer_names.NOT_NEEDED:
        return f" Leave it out: {peer_names.NOT_NEEDED[leaf]}."

    section = key.removesuffix(leaf)
    siblings = [each.removeprefix(section) for each in known if each.startswith(section)]
    close = [each for each in known if each.endswith(f".{leaf}")]
    if not close:
        close = [section + each for each in difflib.get_close_matches(leaf, siblings, n=1, cutoff=0.75)]
    if not (section and siblings):
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.75) or close
    return f" Did you mean {close[0]}?" if close else ""
