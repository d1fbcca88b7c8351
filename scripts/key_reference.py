"""Writes docs/keys.md. Keys and types come from the schema, and defaults and meanings from conf/."""

import re
from collections.abc import Collection, Iterator, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, JsonValue
from pydantic.fields import FieldInfo

from bootstrap import ROOT
from harness.config import agents, schema, servers, sweeps

PAGE = ROOT / "docs/keys.md"
HEAD = """# Every key

[Commands and settings](config.md) says how to set a key, and how sizes, times and schedules are written.
`python scripts/key_reference.py` makes this page from the schema and from [conf/](../conf).
"""
NOT_SET_BY_HAND = ("name", "definitions")
# Every agent has this key, and no file in conf/ sets it.
LABEL = ("label", "text, or null", "`null`", "the agent's name in tables and figures, in place of its kind")
# By the function that reads the value.
READERS = {"parse_bytes": "size", "parse_duration": "time", "_rising": "number or schedule"}
READERS |= {"_from_flag": "auto, false or list"}
WORDS = {bool: "true or false", int: "whole number", float: "number", str: "text", NoneType: "null"}
WORDS |= {list: "list", tuple: "list", dict: "mapping"}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}

Entries = dict[str, tuple[str, str]]  # each key's default and meaning
Row = tuple[str, str, str, str]  # a key, its type, its default and its meaning
Models = dict[str, type[BaseModel]]


def entries(*files: str) -> Entries:
    """Reads these files of conf/. A later file's value wins, as does its comment if it has one."""
    found: Entries = {}
    for name in files:
        section = ""
        text = (ROOT / "conf" / f"{name}.yaml").read_text("utf-8")
        for indent, key, value, comment in re.findall(r"^( *)(\w+): ?(.*?)(?: ?# (.*))?$", text, re.M):
            if indent:
                key = f"{section}.{key}"
            else:
                section = key
            if not comment and key in found:
                comment = found[key][1]
            found[key] = value, comment
    return found


def kind(annotation: Any, notes: Sequence[Any] = ()) -> str:
    """Returns a type in words. `notes` are the validators and bounds that are annotated on it."""
    origin = get_origin(annotation)
    inner = get_args(annotation)
    if annotation is JsonValue:
        return "mapping, text or null"
    if origin is Annotated:
        return kind(inner[0], [*inner[1:], *notes])
    notes = [each for note in notes for each in (note.metadata if isinstance(note, FieldInfo) else [note])]
    readers = [getattr(getattr(note, "func", None), "__name__", "") for note in notes]
    for reader in readers:
        if reader in READERS:
            return READERS[reader]
    if origin in (Union, UnionType):
        kinds = dict.fromkeys(kind(each) for each in inner)
        return ", or ".join(kinds).replace("null", "auto" if "_read_auto" in readers else "null")
    if origin is Literal:
        return ", ".join(f"`{each}`" for each in inner)
    # A narrower bound comes later, and replaces the one on its side.
    bounds = {
        name[0]: (sign, getattr(note, name))
        for note in notes
        for name, sign in BOUNDS.items()
        if hasattr(note, name)
    }
    limits = " and ".join(f"{sign} {limit:,}" for sign, limit in bounds.values() if limit < 10**9)
    return f"{WORDS.get(origin or annotation, 'mapping')} {limits}".strip()


def rows(model: type[BaseModel], known: Entries, inside: str = "") -> Iterator[Row]:
    """Yields each key with its type, default and meaning."""
    for name, field in model.model_fields.items():
        key = inside + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            if key in known:
                yield from rows(field.annotation, known, f"{key}.")
        elif key not in (*NOT_SET_BY_HAND, "agent", "label"):
            default, meaning = known[key]
            assert meaning, f"{key} has no comment in conf/."
            yield (
                key,
                kind(field.annotation, field.metadata),
                "required" if default == "???" else f"`{default}`",
                meaning,
            )


def table(title: str, prefix: str, listed: Collection[Row]) -> str:
    lines = [
        f"| `{prefix}{key}` | {what} | {default} | {_linked(meaning)} |"
        for key, what, default, meaning in listed
    ]
    return "\n".join(
        [f"## {title}", "", "| key | type | default | meaning |", "|---|---|---|---|", *lines, ""]
    )


def agent_tables() -> Iterator[str]:
    """Yields the agents' tables. A key that several agents have stands once, with each one's default."""
    models = {name: kind for name, kind in agents.KINDS.items() if issubclass(kind, agents.BuiltInConfig)}
    each_agents = {
        name: list(rows(model, entries("agent/shared/network", "agent/shared/replay", f"agent/{name}")))
        for name, model in models.items()
    }
    shared: Models = {
        "DQN, PPO, SAC and TD3": agents.BuiltInConfig,
        "DQN, SAC and TD3": agents.OffPolicyConfig,
    }
    shown: set[str] = set()
    for title, model in shared.items():
        listed = []
        for key, what, _, meaning in each_agents["dqn"]:
            if key in model.model_fields.keys() - shown:
                listed.append((key, what, _default_of_each(key, each_agents), meaning))
        shown |= model.model_fields.keys()
        yield table(title, "agent.", listed)
    for name, listed in each_agents.items():
        yield table(f"agent={name}", "agent.", [row for row in listed if row[0] not in shown])
    others = {name: kind for name, kind in agents.KINDS.items() if name not in models}
    for name, other in others.items():
        yield table(f"agent={name}", "agent.", list(rows(other, entries(f"agent/{name}"))))


def _default_of_each(key: str, each_agents: dict[str, list[Row]]) -> str:
    agents_by_default: dict[str, list[str]] = {}
    for name, listed in each_agents.items():
        for own_key, _, default, _ in listed:
            if own_key == key:
                agents_by_default.setdefault(default, []).append(name)
    if len(agents_by_default) == 1:
        return next(iter(agents_by_default))
    return "; ".join(f"{default} ({', '.join(names)})" for default, names in agents_by_default.items())


def page() -> str:
    def group(title: str, name: str, model: type[BaseModel], file: str) -> str:
        return table(title, f"{name}.", list(rows(model, entries(f"{name}/{file}"))))

    server = rows(servers.ServerConfig, entries("env/shared/server"))
    return "\n".join(
        [
            HEAD,
            table("The run", "", list(rows(schema.Config, entries("config")))),
            group("The budget, as in budget=laptop", "budget", schema.BudgetConfig, "laptop"),
            group("The env, as in env=gym", "env", schema.EnvConfig, "gym"),
            table("A server", "env.server.", list(server)),
            table("Every agent", "agent.", [LABEL]),
            *agent_tables(),
            group("The runtime", "runtime", schema.RuntimeConfig, "auto"),
            group("Slurm", "launcher", schema.LauncherConfig, "here"),
            table("Sweeps and searches", "", list(rows(sweeps.SweepSettings, entries("config")))),
        ]
    )


def _linked(meaning: str) -> str:
    return re.sub(r"docs/(([\w-]+)\.md)", r"[\2](\1)", meaning).replace("_target_", "`_target_`")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
