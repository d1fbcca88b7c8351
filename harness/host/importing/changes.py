"""Follows changes to a script's lists and dicts. Whatever a change may reach unseen becomes `Code`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from harness.host.importing.values import ANY_KEYS, MOST_VALUES, Code, members, merged, unsure

READING_METHODS = ("count", "index", "keys", "values", "items", "get")


@dataclass(eq=False)
class Built:
    """An AlgorithmConfig, or a dict that is handed to an algorithm."""

    algorithm: str
    settings: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    stop: Any = None


def contents(value: Any) -> Any:
    return value.settings if isinstance(value, Built) else value


def reachable(value: Any) -> list[Any]:
    """Returns the value, and all that it holds or may stand for."""
    found: dict[int, Any] = {}
    waiting = [value]
    while waiting:
        each = contents(waiting.pop())
        if id(each) not in found:
            found[id(each)] = each
            waiting += each.holds if isinstance(each, Code) else members(each)
    return list(found.values())


def forget(value: Any, line: int) -> None:
    """Makes a list's or a dict's entries unknown. It does so in place, so that every alias sees it."""
    if isinstance(value, list):
        value[:] = [unsure(line, *value)]
    elif isinstance(value, dict):
        has_mark = any(str(key).startswith(ANY_KEYS) for key in value)
        value.update({key: unsure(line, each) for key, each in value.items()})
        if not has_mark:
            value[f"{ANY_KEYS}{line}"] = unsure(line)


class Changes:
    """A block is a part of the script that may not run, or may run often, such as a branch or a loop.

    What a block does to its own values counts. What it does to an outer value makes that unknown.
    """

    def __init__(self) -> None:
        self._block: object = None
        self._homes: dict[int, tuple[Any, object]] = {}  # each list and dict with its block, by its id

    @contextmanager
    def block(self) -> Iterator[None]:
        outer = self._block
        self._block = object()
        yield
        self._block = outer

    def note(self, value: Any) -> None:
        """Makes the present block the home of a value that is new."""
        if isinstance(value, list | dict):
            self._homes.setdefault(id(value), (value, self._block))

    def adopt(self, settings: dict[str, Any]) -> None:
        self._homes[id(settings)] = (settings, self._block)

    def section(self, settings: dict[str, Any], key: Any) -> Any:
        """Returns a dict's entry. One of RLlib's defaults, such as `model`, is made."""
        inner = settings.setdefault(key, {})
        self._homes.setdefault(id(inner), (inner, self._home(settings)))
        return inner

    def update(self, settings: dict[str, Any], changes: dict[str, Any], line: int) -> None:
        if not self._is_sure(settings):
            changes = {key: unsure(line, settings.get(key), each) for key, each in changes.items()}
        settings.update(merged(settings, changes, line))

    def remove(self, settings: dict[str, Any], key: Any, line: int) -> Any:
        """Removes an entry, and returns its value."""
        if self._is_sure(settings):
            return settings.pop(key)
        settings[key] = unsure(line, settings[key])
        return settings[key]

    def call(self, owner: Any, method: str, arguments: list[Any], code: Code, line: int) -> Any:
        """Follows a method of a list or a dict, and returns its result. `code` is for an unknown one."""
        has_key = isinstance(owner, dict) and bool(arguments) and isinstance(arguments[0], str)
        if method == "copy":
            return owner.copy()
        if has_key and method in ("get", "setdefault", "pop") and arguments[0] in owner:
            return self.remove(owner, arguments[0], line) if method == "pop" else owner[arguments[0]]
        result = Code(code.text, holds=(*members(owner), *arguments))
        if has_key and method == "setdefault":
            is_open = any(str(key).startswith(ANY_KEYS) for key in owner)
            self.update(owner, {arguments[0]: result if is_open else [*arguments, None][1]}, line)
            return owner[arguments[0]]
        if has_key and method in ("get", "pop"):
            return Code(code.text, holds=tuple(arguments))
        if method in READING_METHODS:
            return result
        if isinstance(owner, list) and method in ("append", "extend") and len(arguments) == 1:
            added = arguments if method == "append" else arguments[0]
            if isinstance(added, list | tuple) and self._is_sure(owner) and len(owner) < MOST_VALUES:
                owner.extend(added)
                return None
        if isinstance(owner, list):
            owner.extend(arguments)
        forget(owner, line)
        return result

    def _home(self, value: Any) -> object:
        return self._homes.get(id(value), (None, None))[1]

    def _is_sure(self, value: Any) -> bool:
        return self._home(value) is self._block
