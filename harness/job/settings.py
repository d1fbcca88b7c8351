"""`agent.settings.*`, as a script reads them."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from harness.errors import Refused


class NoSuchSetting(Refused, KeyError):
    __str__ = Refused.__str__


class Settings(Mapping[str, Any]):
    def __init__(self, given: dict[str, Any]) -> None:
        self.unread = set(given)
        self._values = dict(given)

    def declare(self, defaults: dict[str, Any]) -> None:
        """Makes `defaults` all the settings that there are, and gives each value its default's type."""
        for name, value in self._values.items():
            if name not in defaults:
                close = difflib.get_close_matches(name, defaults, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(defaults)}."
                raise Refused(f"The script has no setting {name}, given as agent.settings.{name}. {hint}")
            self._values[name] = _like(defaults[name], value, name)
        self._values = defaults | self._values
        self.unread = set()

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        if name not in self._values:
            raise NoSuchSetting(
                f"The script reads the setting {name}, which has no value. Add agent.settings.{name}=... to "
                f"the command, or give it a default: job.current({name}=...)."
            )
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def _like(default: Any, value: Any, name: str) -> Any:
    """Returns the value in its default's type, so that `1e6` may be a count, and `1` a rate."""
    kind = type(default)
    if value is None or kind not in (bool, int, float) or type(value) is kind:
        return value
    if kind is not bool and type(value) in (int, float):
        return kind(value) if kind(value) == value else value
    wanted = "true or false" if kind is bool else "a number"
    raise Refused(f"agent.settings.{name}={value} must be {wanted}, as its default, {default}, is.")
