"""Follows changes to a script's lists and dicts. Whatever a change may reach unseen becomes `Code`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from harness.host.importing.values import (
    ANY_KEYS,
    MOST_VALUES,
    Code,
    is_open,
    members,
    merged,
    require_small,
    unsure,
)

READING_METHODS = ("count", "index", "keys", "values", "items", "get")


@dataclass(eq=False)
class Built:
    """An AlgorithmConfig, or a dict that is handed to an algorithm."""

    algorithm: str
    settings: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    stop: Any = None
    has_own_stop: bool = False  # Tune was given one, or none.
    dicts: list[dict[str, Any]] = field(default_factory=list)  # what `to_dict` has returned
    trained: list[dict[str, Any]] = field(default_factory=list)  # the settings that a training may get


@dataclass(eq=False)
class Unset:
    """An entry that a dict lacked when it was read. It may be one of RLlib's defaults, such as `model`."""

    settings: dict[str, Any]
    key: Any


def contents(value: Any) -> Any:
    return value.settings if isinstance(value, Built) else value


def reachable(value: Any) -> list[Any]:
    """Returns the value, and all that it holds or may stand for."""
    found: dict[int, Any] = {}
    waiting = [value]
    while waiting:
        each = contents(waiting.pop())
        if id(each) in found:
            continue
        found[id(each)] = each
        if isinstance(each, Unset):
            waiting.append(each.settings.get(each.key))
        else:
            waiting += each.holds if isinstance(each, Code) else members(each)
    return list(found.values())


class Changes:
    """A block is a part of the script that may not run, or may run often, such as a branch or a loop.

    What a block does to its own values counts. What it does to an outer value makes that unknown.
    A value escapes if code that is not followed can reach it. It is then unknown for good.
    """

    def __init__(self, on_escape: Callable[[list[Any]], None], spend: Callable[[int], None]) -> None:
        """`on_escape` gets the values that escape, and `spend` the number of steps that are taken."""
        self.changed: list[int] = []  # the home of the list or the dict, for each change so far
        self._on_escape = on_escape
        self._spend = spend
        self._block = 0  # Blocks are numbered as they begin.
        self._blocks = 0
        self._homes: dict[int, tuple[Any, int]] = {}  # each list and dict with its block, by its id
        self._escaped: dict[int, Any] = {}
        self._escaped_keys: set[tuple[int, Any]] = set()
        self._twins: dict[int, list[dict[str, Any]]] = {}

    @contextmanager
    def block(self) -> Iterator[int]:
        outer = self._block
        self._blocks += 1
        self._block = self._blocks
        yield self._block
        self._block = outer

    def note(self, value: Any) -> None:
        """Makes the present block the home of a value that is new, and of what is new within it."""
        if isinstance(value, list | dict) and id(value) not in self._homes:
            self._homes[id(value)] = (value, self._block)
            for each in members(value):
                self.note(each)

    def adopt(self, settings: dict[str, Any], block: int) -> bool:
        """Takes over a dict if it was made in a block that has just ended, and says whether it was."""
        if self._home(settings) != block:
            return False
        self._homes[id(settings)] = (settings, self._block)
        return True

    def copied(self, value: Any) -> Any:
        """Returns a deep copy."""
        require_small(value)
        result = copy.deepcopy(value)
        reached = reachable(result)
        self._spend(len(reached))
        for each in reached:
            self.note(each)
        return result

    def may_be_one(self, *dicts: dict[str, Any]) -> None:
        """Notes that these dicts may be the same one, so that a change to one makes the others unknown."""
        group = [twin for each in dicts for twin in self._twins.get(id(each), [each])]
        group = list({id(each): each for each in group}.values())
        self._twins |= dict.fromkeys(map(id, group), group)

    def escape(self, value: Any, line: int) -> None:
        """Makes all that a value holds unknown, since code that is not followed may change or call it."""
        reached = reachable(value)
        self._spend(len(reached))
        for each in reached:
            if isinstance(each, Unset):
                self._escaped_keys.add((id(each.settings), each.key))
                self._touch(each.settings, line)
                each.settings[each.key] = unsure(line, each.settings.get(each.key))
            elif isinstance(each, list | dict):
                self._touch(each, line)
                self._forget(each, line)
        self._on_escape(reached)

    def section(self, settings: dict[str, Any], key: Any, line: int) -> Any:
        """Returns a dict's entry. One of RLlib's defaults, such as `model`, is made."""
        if key not in settings:
            self._touch(settings, line)
            inner: dict[str, Any] = {}
            self._homes[id(inner)] = (inner, self._home(settings))
            settings[key] = inner
            if id(settings) in self._escaped:
                self._forget(inner, line)
        return settings[key]

    def update(self, settings: dict[str, Any], changes: dict[str, Any], line: int) -> None:
        """Sets entries. A value escapes if it is uncertain whether, or under which names, it is kept."""
        changes = dict(changes)
        escaping = []
        for key, value in changes.items():
            self.note(value)
            is_sure = self._is_sure(settings) and (id(settings), key) not in self._escaped_keys
            if not is_sure:
                changes[key] = unsure(line, settings.get(key), value)
            if not is_sure or id(settings) in self._twins:
                escaping.append(value)
        if changes:
            self._touch(settings, line)
        settings.update(merged(settings, changes, line))
        self.escape(tuple(escaping), line)

    def remove(self, settings: dict[str, Any], key: Any, line: int) -> Any:
        """Removes an entry, and returns its value."""
        self._touch(settings, line)
        if self._is_sure(settings) and (id(settings), key) not in self._escaped_keys:
            return settings.pop(key)
        settings[key] = unsure(line, settings[key])
        return settings[key]

    def call(self, owner: Any, method: str, arguments: list[Any], code: Code, line: int) -> Any:
        """Follows a method of a list or a dict, and returns its result. `code` is for an unknown one."""
        has_key = isinstance(owner, dict) and bool(arguments) and isinstance(arguments[0], str)
        if method == "copy":
            return owner.copy()
        if has_key and method in ("get", "setdefault", "pop"):
            return self._entry(owner, method, arguments, code, line)
        if method in READING_METHODS:
            return Code(code.text, holds=(*members(owner), *arguments))
        if isinstance(owner, list) and method in ("append", "extend") and len(arguments) == 1:
            added = arguments if method == "append" else arguments[0]
            if isinstance(added, list | tuple) and self._is_sure(owner) and len(owner) < MOST_VALUES:
                self._touch(owner, line)
                owner.extend(added)
                return None
        self.escape((owner, *arguments), line)
        return Code(code.text, holds=(owner, *arguments))

    def _entry(self, owner: dict[str, Any], method: str, arguments: list[Any], code: Code, line: int) -> Any:
        """Follows `get`, `setdefault` or `pop`. A key that seems to be missing may have RLlib's default."""
        key, *fallback = arguments
        if key in owner:
            found = self.remove(owner, key, line) if method == "pop" else owner[key]
            if not isinstance(found, Code) or not fallback:
                return found
            result = Code(code.text, holds=(found, *fallback))  # An unknown entry may not be there.
        else:
            result = Code(code.text, holds=(Unset(owner, key), *fallback))
        if method == "setdefault":
            self.update(owner, {key: result}, line)
        return result

    def _touch(self, value: Any, line: int) -> None:
        """Notes that a list or a dict is changed."""
        self.changed.append(self._home(value))
        for twin in self._twins.get(id(value), []):
            if twin is not value:
                self._forget(twin, line)

    def _forget(self, value: list[Any] | dict[str, Any], line: int) -> None:
        """Makes a list's or a dict's entries unknown. It does so in place, so that every alias sees it."""
        if id(value) in self._escaped:
            return
        self._escaped[id(value)] = value
        if isinstance(value, list):
            value[:] = [unsure(line, *value)]
        else:
            value.update({key: unsure(line, each) for key, each in value.items()})
            if not is_open(value):
                value[f"{ANY_KEYS}{line}"] = unsure(line)

    def _home(self, value: Any) -> int:
        return self._homes.get(id(value), (None, 0))[1]

    def _is_sure(self, value: Any) -> bool:
        return self._home(value) == self._block and id(value) not in self._escaped
