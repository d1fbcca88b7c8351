"""Finds out whose config a file is, and which of its entries and which algorithm are meant."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harness.config import spelling
from harness.errors import Refused
from harness.host.importing import envs, rllib, rllib_keys, zoo
from harness.host.importing.translation import Translation
from harness.host.importing.values import shown

ZOO_KEYS = {"n_timesteps", "n_envs", "policy", "policy_kwargs", "learning_rate", "train_freq", "n_epochs"}
RLLIB_KEYS = {
    "env",
    "env_config",
    "framework",
    *(key for each in rllib_keys.OLD.values() for key in each),
    *rllib_keys.ONLY_NEW.split(),
    *rllib_keys.ONLY_OLD.split(),
}
ZOO_ATARI = "atari"
ZOO_DEFAULT = "default"
USUAL_GAME = "PongNoFrameskip-v4"


class Chosen(NamedTuple):
    translation: Translation
    source: str  # in words
    entry: str | None  # its name, if the file has several


def translate(
    values: dict[str, Any], path: Path, entry: str | None, algorithm: str | None, steps: int | None
) -> Chosen:
    """Translates the entry that is meant. `entry` and `algorithm` are the user's choices, if any."""
    if "defaults" in values or isinstance(values.get("agent"), dict):
        raise Refused(f"{path} is a config of ours already. See docs/config.md for how to use it.")
    name = None
    config = values
    entries = {str(key): each for key, each in values.items() if _is_entry(key, each)}
    if entries:
        name = _entry_name(entries, path, entry)
        config = entries[name]
    elif entry:
        raise Refused(f"{path} has one config, and no entries. Leave out --entry.")
    label = None
    if len(entries) > 1 and name:
        label = entry if name == ZOO_ATARI else name

    if _is_zoos(config):
        named = next((each for each in (path.stem, *path.parts[-4:-3]) if each.lower() in zoo.ALL), None)
        chosen = _algorithm(algorithm, named, config, zoo.SIGNS, list(zoo.DEFAULTS))
        translation = zoo.translate(config, chosen, _zoo_env(name, entry, path), steps)
        return Chosen(translation, f"RL Zoo's {chosen}", label)

    config = _with_experiments_keys(config)
    named = config.pop("run", None)
    if not RLLIB_KEYS.intersection(config) and not named:
        raise Refused(f"{path} has none of the keys of an RLlib config, or of an entry of RL Zoo.")
    chosen = _algorithm(algorithm, named, config, rllib_keys.SIGNS, sorted(rllib_keys.OLD))
    is_new = rllib.is_new_stack(config, chosen, is_python=path.suffix.lower() == ".py")
    source = f"RLlib's {chosen.upper()}, with the defaults of its {'new' if is_new else 'old'} API stack"
    return Chosen(rllib.translate(config, chosen, steps, is_new=is_new), source, label)


def _is_zoos(values: Any) -> bool:
    return isinstance(values, dict) and bool(ZOO_KEYS.intersection(values)) and "actor_lr" not in values


def _is_entry(key: str, values: Any) -> bool:
    """Says whether a key at the top of a file holds an entry, and not a section of a single config."""
    if not isinstance(values, dict):
        return False
    has_config = isinstance(values.get("config"), dict)
    if key in ("config", *RLLIB_KEYS, *ZOO_KEYS, "env_kwargs"):
        return has_config and "run" in values
    return has_config or "run" in values or _is_zoos(values)


def _with_experiments_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Returns an experiment's config, with the keys that stand beside it, such as `env` and `stop`."""
    config = values.get("config")
    if not isinstance(config, dict):
        return dict(values)
    beside = {key: value for key, value in values.items() if key != "config" and value not in (None, {})}
    return config | beside


def _entry_name(entries: Mapping[str, Any], path: Path, entry: str | None) -> str:
    if entry is None and len(entries) == 1:
        return next(iter(entries))
    name = spelling.as_listed(entry or "", entries)
    if name in entries:
        return name
    if ZOO_ATARI in entries and envs.ATARI_ID.fullmatch(name):
        return ZOO_ATARI
    problem = f"has no entry {entry}" if entry else f"has {len(entries):,} entries"
    advice = f" For another env, add env.id=ID to --entry {ZOO_DEFAULT}." if ZOO_DEFAULT in entries else ""
    names = ", ".join(map(shown, list(entries)[:100]))
    raise Refused(f"{path} {problem}. Choose one with --entry: {names}.{advice}")


def _zoo_env(name: str | None, entry: str | None, path: Path) -> str | None:
    """Returns the id of an entry's env. The config.yml of a run has it only in its folder's name."""
    if name == ZOO_ATARI:
        return entry if entry and envs.ATARI_ID.fullmatch(entry) else USUAL_GAME
    if name is None and re.fullmatch(r".+-v\d+", path.parent.name):
        return path.parent.name
    return None if name == ZOO_DEFAULT else name


def _algorithm(
    asked: str | None, named: Any, config: Mapping[str, Any], signs: Mapping[str, str], known: list[str]
) -> str:
    """Returns the algorithm that the user asks for, or that the file names, or that its keys betray."""
    betrayed = [name for name, keys in signs.items() if any(key in config for key in keys.split())]
    name = asked or named or (betrayed[0] if len(betrayed) == 1 and betrayed[0] in known else None)
    if name is None:
        raise Refused(
            f"The file does not say which algorithm it is for. Add --algorithm: {', '.join(known)}."
        )
    if str(name).lower() not in known:
        raise Refused(
            f"Nothing here matches the algorithm {shown(name)}. To read the file as one of "
            f"{', '.join(known)}, give that with --algorithm. Or keep your script: see docs/own-script.md."
        )
    return str(name).lower()
