"""The values that are read from another library's file: plain data, and marks for what is not."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from harness.config.files import MAX_DEPTH
from harness.errors import Refused

MOST_VALUES = 100_000
SHOWN_CHARACTERS = 80
ANY_KEYS = "any other key at line "  # begins the key that marks a dict as having unknown keys
TOO_LARGE = (
    f"It expands to over {MOST_VALUES:,} values or {MAX_DEPTH} levels of nesting, which a config may not."
)


@dataclass(frozen=True)
class Code:
    """A value that only running the file would give."""

    text: str
    name: str | None = None  # as `module:name`, if it is only the name of something
    holds: tuple[Any, ...] = field(default=(), compare=False, repr=False)  # what a change to it may reach

    def __deepcopy__(self, _: Any) -> "Code":
        return self


def unsure(line: int, *possible: Any) -> Code:
    return Code(f"a value that line {line} may change", holds=possible)


def is_open(values: dict[str, Any]) -> bool:
    """Says whether a dict has unknown keys."""
    return any(str(key).startswith(ANY_KEYS) for key in values)


def is_class(value: Any) -> bool:
    """Says whether a value is written as the name of a class, such as `nn.Tanh`."""
    return isinstance(value, Code) and bool(re.fullmatch(r"(\w+\.)*[A-Z]\w*[a-z]\w*", value.text))


def merged(old: dict[str, Any], new: dict[str, Any], line: int) -> dict[str, Any]:
    """Returns `old | new`. If `new` has unknown keys, it may replace any of the old values."""
    if is_open(new):
        old = {key: unsure(line, value) for key, value in old.items()}
    return old | new


def require_small(values: Any) -> None:
    """Raises Refused for values that hold themselves, or that hold one part a vast number of times."""
    waiting = [(values, 0)]
    count = 0
    while waiting:
        value, depth = waiting.pop()
        inner = members(value)
        count += len(inner)
        if count > MOST_VALUES or depth > MAX_DEPTH:
            raise Refused(TOO_LARGE)
        waiting += [(each, depth + 1) for each in inner]


def has_code(value: Any) -> bool:
    return isinstance(value, Code) or any(map(has_code, members(value)))


def shown(value: Any) -> str:
    """Returns a value as one short line, much as one would type it."""
    text = printable(_typed(value))
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..."


def printable(text: str) -> str:
    """Returns a text on one line, with nothing that a terminal or a YAML reader would act on."""
    return "".join(each if each.isprintable() else "?" for each in " ".join(text.split()))


def _typed(value: Any) -> str:
    if isinstance(value, Code):
        return value.text
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_typed(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_typed, value)) + "]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []
