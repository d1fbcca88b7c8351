"""Finds again the runs and sweeps that an earlier release named.

With run.if_exists=resume, a name comes from the settings. So a key that is added later must not change it,
and neither may a default that has changed since commit 3166009, which first wrote format 2.
"""

from functools import cache
from typing import Any

from harness.config import defaults, schema
from harness.config.schema import Config
from harness.storage import configs

# The keys that decide a result, and whose default is not the value that a run of that release has.
KEYS_WITH_NEW_DEFAULTS = (
    ("env", "score"),
    ("env", "action_mask"),
    ("env", "channels"),
    ("env", "picture_scale"),
    ("train", "mix_seeds"),
)
FORMER_EVAL_MAX_STEPS = 2000
FORMER_SEARCH_EPISODES = configs.ADDED_IN_3["search"]["episodes"]


def is_its_config(config: Config) -> bool:
    """Says whether the config is that of a run from that release, or from an earlier one."""
    return config.env.score is None


def with_former_defaults(config: Config) -> Config:
    """Returns the config with that release's default in each key that decides a result and has today's."""
    for section, name in KEYS_WITH_NEW_DEFAULTS:
        if getattr(getattr(config, section), name) == getattr(config.default_section(section), name):
            former = configs.value_if_absent(section, name, config.agent.name)
            config = config.but(**{section: {name: former}})
    return config


def values_for_run_name(config: Config) -> dict[str, Any]:
    """Returns the plain values, without each key since that release whose value stands for its absence."""
    return _without_absent_keys(config, kept=configs.ADDED_IN_2)


def values_for_sweep_name(config: Config) -> dict[str, Any]:
    """Does the same for every key but the original ones, and leaves out the section `run`."""
    values = _without_absent_keys(config, kept={})
    del values["run"]
    return values


def _without_absent_keys(config: Config, kept: dict[str, Any]) -> dict[str, Any]:
    values = config.plain()
    for (section, name), absent in _absent_values(config.agent.name).items():
        if name is None:
            if section not in kept and values[section] == absent:
                del values[section]
        elif name not in kept.get(section, ()) and values[section][name] == absent:
            del values[section][name]
    return {section: part for section, part in values.items() if part != {}}


@cache
def _absent_values(agent_name: str) -> dict[tuple[str, str | None], Any]:
    """Returns the plain value that stands for the absence of each later key."""
    found = {}
    for section, name in configs.later_keys(agent_name):
        value = configs.value_if_absent(section, name, agent_name)
        usual = defaults.of_section(section, agent_name)
        if name and name in usual and value == usual[name]:  # conf/ may spell it with `auto` or a unit.
            value = schema.default_section(section, agent_name).model_dump(mode="json")[name]
        found[section, name] = value
    return found
