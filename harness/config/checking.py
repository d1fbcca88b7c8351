"""Checks values against a section of the schema, and says in one plain line what is wrong."""

import difflib
import re
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.config import facts, hydra_keys, peer_names
from harness.config.agents import KINDS
from harness.config.values import Section
from harness.errors import Refused

S = TypeVar("S", bound=Section)


class NotThisAgents(Refused):
    """The chosen agent has no such setting. Another agent may have it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def validate_as(kind: type[S], values: Any, prefix: str = "") -> S:
    """Returns the checked section, or raises Refused. `prefix` is where it stands in a whole config."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        failure = _most_telling(error.errors())
    raise _refusal(failure, kind, prefix)


def known_keys(kind: type[Section]) -> list[str]:
    return list(dict.fromkeys(key for key, _ in facts.fields(kind)))


def unknown_key(key: str, known: list[str], agent_prefix: str = "") -> str:
    """Returns the message for a key that does not exist, with the one that was probably meant."""
    if hydra_keys.is_hydras(key):
        return hydra_keys.problem(key)
    return f"There is no setting {key}.{_advice(key, known, agent_prefix or 'agent.')}"


def _most_telling(failures: list[ErrorDetails]) -> ErrorDetails:
    """Picks the form that got furthest, since a value that may take several forms fails once for each."""
    first_place = failures[0]["loc"][:3]
    of_first_value = [each for each in failures if each["loc"][:3] == first_place]
    return max(of_first_value, key=lambda each: len(each["loc"]))


def _refusal(failure: ErrorDetails, kind: type[Section], prefix: str) -> Refused:
    path = [str(part) for part in failure["loc"]]
    agent = None
    if not prefix and len(path) > 1 and path[0] == "agent":
        agent = path.pop(1)  # Pydantic puts the agent's name into the path.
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
    if not key:
        return Refused(f"In this config, {problem}.")
    if isinstance(failure["input"], dict) and failure["type"] == "value_error" and "." not in key:
        return Refused(f"In {key}, {problem}.")
    return Refused(f"{key}={str(failure['input'])[:80]}: {problem}.")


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
