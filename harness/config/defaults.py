"""Each key's default, read from conf/ without Hydra. An image has only the files of conf/agent/."""

import copy
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from harness.util import assets

# The file that has all of a group's keys. The other sections are in config.yaml.
GROUP_FILES = {"env": "gym", "budget": "laptop", "runtime": "auto", "launcher": "here"}
NO_DEFAULT = "???"


def of_agent(name: str) -> dict[str, Any]:
    """Returns the settings of `agent=NAME`, with those that it shares with other agents."""
    own = _read(f"agent/{name}")
    values: dict[str, Any] = {}
    for entry in own.pop("defaults", ()):
        if isinstance(entry, str) and entry != "_self_":
            values |= of_agent(entry.partition("@")[0])
    return values | own


def of_section(section: str, agent_name: object = None) -> Any:
    """Returns the default of a key at the top of a config, which for a section is a dict."""
    if section == "agent":
        is_ours = agent_name in [path.stem for path in (assets.CONF_DIR / "agent").glob("*.yaml")]
        return of_agent(str(agent_name)) if is_ours else {}
    if section in GROUP_FILES:
        return _read(f"{section}/{GROUP_FILES[section]}")
    return copy.deepcopy(_parsed(assets.CONF_DIR / "config.yaml").get(section, {}))


def of_server() -> dict[str, Any]:
    """Returns the defaults of env.server, for a config that has one."""
    return _read("env/shared/server")


def filled(values: dict[str, Any], deleted: Collection[str]) -> dict[str, Any]:
    """Returns the values with the default of each key that a user's own file in a group has left out."""
    result = dict(values)
    for section in ("agent", *GROUP_FILES):
        given = values.get(section)
        if not isinstance(given, dict):
            continue
        absent = {
            name: value
            for name, value in of_section(section, given.get("name")).items()
            if name not in given and value != NO_DEFAULT and f"{section}.{name}" not in deleted
        }
        result[section] = given | absent
    return result


def _read(name: str) -> dict[str, Any]:
    return copy.deepcopy(_parsed(assets.CONF_DIR / f"{name}.yaml"))


@cache
def _parsed(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = yaml.safe_load(path.read_bytes())
    return values
