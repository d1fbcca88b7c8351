"""Overrides as a Python dict, turned into those that one would type."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from harness.config import definitions, keys, literals
from harness.config.facts import Fact
from harness.config.folders import GROUPS
from harness.config.overrides import MAX_BRACKETS, quoted
from harness.errors import Refused

Overrides = Sequence[str] | Mapping[str, Any]

# A class that is given for a group stands for this choice, with the class in this key.
FOR_A_CLASS = {"env": ("gym", "env.id"), "agent": ("custom", "agent.target")}
_PLAIN_KEY = re.compile(r"[\w.-]+")


def typed(given: Overrides, *, sweep: bool = False) -> Sequence[str]:
    """Returns the overrides as lines. In a `sweep`, a list holds the values to try."""
    if isinstance(given, str):
        raise Refused(f"Overrides are a dict, or a list of texts, as in {given.split()}.")
    if not isinstance(given, Mapping):
        return given
    values = dict(_flat(given, ""))
    for group, (choice, key) in FOR_A_CLASS.items():
        own = values.get(group)
        candidates = own if isinstance(own, list) else [own]
        if any(map(callable, candidates)):
            values |= {group: choice, key: own}
    writer = _Writer()
    lines = [writer.line(key, value, sweep) for key, value in values.items()]
    if "env.code" not in values:
        folder = definitions.code_folder(writer.homes)
        if folder:
            lines.append(f"env.code={literal(folder)}")
    return lines


def literal(value: Any) -> str:
    """Returns the value in Hydra's grammar, with text that stays text."""
    return _Writer().value(value, "")


def without_references(text: str) -> str:
    """Escapes each ${...}, which OmegaConf would read as a reference, and the backslashes before it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _flat(given: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        key = f"{prefix}{name}"
        is_in_open_key = keys.has(key.rpartition(".")[0], Fact.OPEN)
        is_whole = key == "search.space" or _takes_a_list(key) or is_in_open_key
        if isinstance(value, Mapping) and value and not is_whole:
            yield from _flat(value, f"{key}.")
        else:
            yield key, value


class _Writer:
    """Writes values in Hydra's grammar, and notes the folders of the classes that it meets."""

    def __init__(self) -> None:
        self.homes: set[Path] = set()

    def line(self, key: str, value: Any, sweep: bool) -> str:
        is_swept = sweep and isinstance(value, list | tuple | range) and _is_nested_further(key, value)
        values = value if is_swept else [value]
        if key.lstrip("+") in GROUPS:
            texts = [str(each) for each in values]
        else:
            texts = [self.value(each, key) for each in values]
        return f"{key}={','.join(texts)}"

    def value(self, value: Any, key: str, depth: int = 0) -> str:
        if depth > MAX_BRACKETS:
            raise Refused(f"{key} may have {MAX_BRACKETS} levels of lists and dicts.")
        is_the_keys_own_list = depth == 0 and _takes_a_list(key)
        is_argument = keys.has(key.lstrip("+"), Fact.ARGUMENTS) and not is_the_keys_own_list
        if _is_array(value) and is_argument:
            return self.value({literals.ARRAY: value.tolist(), literals.DTYPE: str(value.dtype)}, key, depth)
        if hasattr(value, "tolist") and not callable(value):
            value = value.tolist()
        if value is None:
            return "null"
        if isinstance(value, bool):
            return "true" if value else "false"
        if isinstance(value, int | float):
            return repr(value)
        if isinstance(value, str | PurePath):
            return quoted(without_references(str(value)))
        if isinstance(value, tuple) and is_argument:
            return self.value({literals.TUPLE: list(value)}, key, depth)
        if hasattr(value, "itemsize") and is_argument and not callable(value):  # a NumPy dtype
            return self.value(str(value), key)
        if isinstance(value, list | tuple | range):
            return f"[{','.join(self.value(each, key, depth + 1) for each in value)}]"
        if isinstance(value, Mapping) and all(_PLAIN_KEY.fullmatch(str(name)) for name in value):
            pairs = (f"{name}:{self.value(each, key, depth + 1)}" for name, each in value.items())
            return "{" + ",".join(pairs) + "}"
        name = self._name_of(value, key)
        if is_argument and not key.endswith("wrappers"):
            return self.value({literals.OBJECT: name}, key)
        return self.value(name, key)

    def _name_of(self, definition: Any, key: str) -> str:
        if not (callable(definition) and hasattr(definition, "__qualname__")):
            raise Refused(
                f"{key} is given a {type(definition).__name__}, which a config cannot hold. Give numbers, "
                "text, lists, dicts with plain keys, or a class, with its arguments as settings."
            )
        name = definitions.name_of(definition)
        home = definitions.home_of(definition.__module__)
        if home:
            self.homes.add(home)
        return name


def _takes_a_list(key: str) -> bool:
    return key in keys.having(Fact.LIST)


def _is_array(value: Any) -> bool:
    """Says whether it is a NumPy array, without the time that importing NumPy takes."""
    return any(kind.__name__ == "ndarray" for kind in type(value).__mro__)


def _is_nested_further(key: str, value: Sequence[Any]) -> bool:
    """Says whether a list has more levels than one value of this key has."""
    if key == "agent.conv":  # A layer may hold pairs, and always begins with a number.
        return any(_depth(each[:1]) > 1 for each in value if _depth(each))
    own_depth = 1 if _takes_a_list(key) else 0
    return _depth(value) > own_depth


def _depth(value: Any) -> int:
    """Returns how many levels of lists a value has, going by the first two items of each."""
    if not isinstance(value, list | tuple | range):
        return 0
    return 1 + max(map(_depth, value[:2]), default=0)
