"""Overrides as a Python dict, turned into those that one would type."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from harness.config import definitions, literals
from harness.config.folders import GROUPS
from harness.config.overrides import ARGUMENT_KEYS, MAX_BRACKETS, OPEN_KEYS
from harness.errors import Refused

Overrides = Sequence[str] | Mapping[str, Any]

# How deep each of these is nested by itself. In a sweep, one more level is a list of values to try.
LIST_KEYS = dict.fromkeys(("callbacks", "env.wrappers", "env.info_keys", "env.data", "env.pip", "env.apt"), 1)
LIST_KEYS |= {"env.server.command": 1, "agent.args": 1, "agent.hidden": 1, "agent.conv": 2}
LIST_KEYS |= {"env.leave_out": 1, "env.clip_observations": 1, "env.requirements": 1}
FOR_A_CLASS = {"env": ("gym", "env.id"), "agent": ("custom", "agent.target")}
_PLAIN_KEY = re.compile(r"[\w.-]+")


def typed(given: Overrides, *, sweep: bool = False) -> Sequence[str]:
    if isinstance(given, str):
        raise Refused(f"Overrides are a dict, or a list of texts, as in {given.split()}.")
    if not isinstance(given, Mapping):
        return given
    writer, values = _Writer(), dict(_flat(given, ""))
    for group, (choice, key) in FOR_A_CLASS.items():
        if any(map(callable, own if isinstance(own := values.get(group), list) else [own])):
            values |= {group: choice, key: own}
    lines = [writer.line(key, value, sweep) for key, value in values.items()]
    if "env.code" not in values and (folder := definitions.code_folder(writer.homes)):
        lines.append(f"env.code={literal(folder)}")
    return lines


def literal(value: Any) -> str:
    """In Hydra's grammar, with text that stays text."""
    return _Writer().value(value, "")


def _flat(given: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        key = f"{prefix}{name}"
        is_whole = (
            key == "search.space"
            or key in LIST_KEYS
            or key.startswith(tuple(f"{each}." for each in OPEN_KEYS))
        )
        if isinstance(value, Mapping) and value and not is_whole:
            yield from _flat(value, f"{key}.")
        else:
            yield key, value


class _Writer:
    def __init__(self) -> None:
        self.homes: set[Path] = set()

    def line(self, key: str, value: Any, sweep: bool) -> str:
        is_several = isinstance(value, list | tuple | range) and _is_nested_further(key, value)
        values = value if sweep and is_several else [value]
        is_group = key.lstrip("+") in GROUPS
        return f"{key}={','.join(str(each) if is_group else self.value(each, key) for each in values)}"

    def value(self, value: Any, key: str, depth: int = 0) -> str:
        if depth > MAX_BRACKETS:
            raise Refused(f"{key} may have {MAX_BRACKETS} levels of lists and dicts.")
        is_argument = key.lstrip("+").startswith(ARGUMENT_KEYS) and (depth or key not in LIST_KEYS)
        if _is_array(value) and is_argument:
            return self.value({literals.ARRAY: value.tolist(), literals.DTYPE: str(value.dtype)}, key, depth)
        value = value.tolist() if hasattr(value, "tolist") and not callable(value) else value
        if value is None or isinstance(value, bool):
            return {None: "null", True: "true", False: "false"}[value]
        if isinstance(value, int | float):
            return repr(value)
        if isinstance(value, str | PurePath):
            # OmegaConf would read ${...} as a reference, and the backslashes before one as escapes.
            text = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
            return QuotedString(text, Quote.single).with_quotes()
        if isinstance(value, tuple) and is_argument:
            return self.value({literals.TUPLE: list(value)}, key, depth)
        if hasattr(value, "itemsize") and is_argument and not callable(value):  # a NumPy dtype
            return self.value(str(value), key)
        if isinstance(value, list | tuple | range):
            return f"[{','.join(self.value(each, key, depth + 1) for each in value)}]"
        if isinstance(value, Mapping) and all(_PLAIN_KEY.fullmatch(str(name)) for name in value):
            pairs = (f"{name}:{self.value(each, key, depth + 1)}" for name, each in value.items())
            return "{" + ",".join(pairs) + "}"
        if not (callable(value) and hasattr(value, "__qualname__")):
            raise Refused(
                f"{key} is given a {type(value).__name__}, which a config cannot hold. Give numbers, text, "
                "lists, dicts with plain keys, or a class, with its arguments as settings."
            )
        name = definitions.name_of(value)
        self.homes |= set(filter(None, [definitions.home_of(value.__module__)]))
        return self.value(
            {literals.OBJECT: name} if is_argument and not key.endswith("wrappers") else name, key
        )


def _is_array(value: Any) -> bool:
    """Says whether it is a NumPy array, without the time that importing NumPy takes."""
    return any(kind.__name__ == "ndarray" for kind in type(value).__mro__)


def _is_nested_further(key: str, value: Sequence[Any]) -> bool:
    """Says whether a list has more levels than one value of this key has."""
    if key == "agent.conv":  # A layer may hold pairs, and always begins with a number.
        return any(_depth(each[:1]) > 1 for each in value if _depth(each))
    return _depth(value) > LIST_KEYS.get(key, 0)


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value[:2]), default=0) if isinstance(value, list | tuple | range) else 0
