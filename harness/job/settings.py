"""`agent.settings.*`, as a script reads them."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from harness.errors import Refused


class NoSuchSetting(Refused, KeyError):
    __str__ = Refused.__str__


class Settings(Mapping[str, Any]):
    def __init__(self, given: dict[str, Any]) -> None:
        self._values, self.unread = dict(given), set(given)

    def declare(self, defaults: dict[str, Any]) -> None:
        """From here on these are all the settings there are, and each has its default's type."""
        for name, value in self._values.items():
            if name not in defaults:
                close = difflib.get_close_matches(name, defaults, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(defaults)}."
                raise Refused(f"The script has no setting {name}, given as agent.settings.{name}. {hint}")
            self._values[name] = _like(defaults[name], value, name)
        self._values, self.unread = defaults | self._values, set()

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
    """So that `1e6` is a count where the default is one, and `1` a rate."""
    kind = type(default)
    if value is None or kind not in (bool, int, float) or type(value) is kind:
        return value
    if kind is not bool and type(value) in (int, float):
        return kind(value) if kind(value) == value else value
    wanted = "true or false" if kind is bool else "a number"
    raise Refused(f"agent.settings.{name}={value} must be {wanted}, as its default, {default}, is.")
