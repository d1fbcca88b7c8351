"""The numbers that `env.info_keys` picks from an env's `info`."""

import difflib
from typing import Any

MAX_KEYS = 50


class InfoReader:
    def __init__(self, keys: list[str]) -> None:
        self._keys, self._waiting = keys, dict.fromkeys(keys, "")
        self._seen: set[str] = set()

    def read(self, info: dict[Any, Any]) -> dict[str, float]:
        """A number may also be a flag, or an array, a tensor or a list with one entry."""
        numbers = {}
        if self._waiting and len(self._seen) < MAX_KEYS:
            self._seen.update(map(str, info))
        for key in self._keys:
            if (value := info.get(key)) is None:
                continue
            try:
                one = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
                numbers[key] = float(+(one.item() if hasattr(one, "item") else one))
                self._waiting.pop(key, None)
            except (RuntimeError, TypeError, ValueError):
                if self._waiting.get(key) == "":
                    self._waiting[key] = f"{value!r:.60}"
        return numbers

    def doubts(self) -> list[str]:
        """A sentence for each key that has given no number so far."""
        return [self._doubt(key, value) for key, value in self._waiting.items()]

    def _doubt(self, key: str, value: str) -> str:
        if value:
            return (
                f"env.info_keys names {key}, which is {value} and not one number, so its column stays empty."
            )
        close = difflib.get_close_matches(key, self._seen, 1)
        hint = (
            f"Did you mean {close[0]}?" if close else f"It had: {', '.join(sorted(self._seen)) or 'nothing'}."
        )
        return f"env.info_keys names {key}, which the env's info never had in the probe. {hint}"
