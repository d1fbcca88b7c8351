"""What the methods of RLlib's configs do with the values that they are given.

Most keep the very object, so a later change to it counts. Some merge a dict into one of the config's own.
"""

from typing import Any

from harness.host.importing.changes import Changes
from harness.host.importing.values import Code, is_open, unsure

WITH_A_DICT = ("update", "update_from_dict", "from_dict")
ENV_KEYS = ("env", "env_config")
# Merged, unless the given dict has another `type`. It is then kept in the place of the config's own.
WITH_A_TYPE = ("exploration_config", "replay_buffer_config")
MERGED_AT_EVERY_DEPTH = ("env_config", "evaluation_config", "optimizer", *WITH_A_TYPE)
MERGED = ("model", *MERGED_AT_EVERY_DEPTH)
MERGED_ONLY_BY_SETTERS = ("q_model_config", "policy_model_config", "learner_config_dict")


def apply(changes: Changes, settings: dict[str, Any], method: str, given: dict[str, Any], line: int) -> None:
    """Changes a config's settings as a call of one of its methods would."""
    out_of_reach = () if method in ("environment", *WITH_A_DICT) else ENV_KEYS
    kept = {key: settings[key] for key in out_of_reach if key in settings.keys() - given}
    if is_open(given):
        others = settings.keys() & {*MERGED, *MERGED_ONLY_BY_SETTERS} - kept.keys()
        changes.escape(tuple(settings[key] for key in others), line)
    merged_keys = MERGED if method in WITH_A_DICT else (*MERGED, *MERGED_ONLY_BY_SETTERS)
    changes.update(settings, {key: each for key, each in given.items() if key not in merged_keys}, line)
    settings |= kept
    for key, value in given.items():
        if key in WITH_A_TYPE and _may_change_type(settings.get(key, {}), value):
            _replace_or_merge(changes, settings, key, value, line)
        elif key in merged_keys:
            if isinstance(value, dict):
                changes.section(settings, key, line)
            _merge(changes, settings, key, value, line, is_deep=key in MERGED_AT_EVERY_DEPTH)


def _merge(
    changes: Changes, settings: dict[str, Any], key: str, value: Any, line: int, *, is_deep: bool
) -> None:
    old = settings.get(key)
    if isinstance(old, dict) and isinstance(value, dict):
        if is_deep and is_open(value):
            changes.escape((old, value), line)
        elif is_deep:
            for name, each in list(value.items()):
                _merge(changes, old, name, each, line, is_deep=True)
        else:
            changes.update(old, value, line)
        return
    if isinstance(value, Code) or (isinstance(old, Code) and isinstance(value, dict)):
        merged_into = old if isinstance(old, dict | Code) else None
        changes.escape((merged_into, value), line)
        value = value if isinstance(value, Code) else unsure(line)
    changes.update(settings, {key: value}, line)


def _may_change_type(old: Any, value: Any) -> bool:
    if not (isinstance(old, dict) and isinstance(value, dict) and "type" in value):
        return False
    return not isinstance(value["type"], str) or value["type"] != old.get("type")


def _replace_or_merge(changes: Changes, settings: dict[str, Any], key: str, value: Any, line: int) -> None:
    """Gives what both ways give. Which is taken may depend on a default of the file's version of RLlib."""
    old = settings.get(key, {})
    section = {name: unsure(line, each) for name, each in old.items()} | value
    changes.escape(old, line)
    changes.update(settings, {key: section}, line)
    changes.may_be_one(section, old, value)
