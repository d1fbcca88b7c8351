"""Reads the numbers that `env.info_keys` picks from an env's `info`."""

import difflib
from collections.abc import Sequence
from itertools import repeat
from operator import is_not, methodcaller
from typing import Any

import numpy as np

from harness.envs.outcomes import Numbers

MAX_KEYS = 50
PLAIN = {type(None), bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQefd")}


class InfoReader:
    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        # The keys that have given no number yet, each with the text of the first other value that it gave.
        self._waiting = dict.fromkeys(keys, "")
        self._seen: set[str] = set()  # the keys that the env gives, for a hint

    def read(self, info: dict[Any, Any]) -> dict[str, float]:
        self._look_at(info)
        numbers = {key: self._number(key, info.get(key)) for key in self._keys}
        return {key: number for key, number in numbers.items() if number is not None}

    def read_each(self, infos: Sequence[dict[Any, Any]]) -> Numbers:
        """Reads the infos of several envs, as a column for each key."""
        self._look_at(infos[0])
        return {key: self._column(key, list(map(methodcaller("get", key), infos))) for key in self._keys}

    def read_batch(self, info: dict[Any, Any], count: int) -> Numbers:
        """Reads the info of a vector env, whose `_key` says which envs have `key`."""
        self._look_at(info)
        numbers = {}
        for key in filter(info.__contains__, self._keys):
            column = info[key]
            is_batch = getattr(column, "ndim", 0) > 0 or isinstance(column, list | tuple)
            if not (is_batch and len(column) == count):
                column = [column] * count
            elif isinstance(column, np.ndarray) and column.size == count:
                column = column.reshape(count).tolist()
            values, given = self._column(key, list(column))
            numbers[key] = values, given & np.asarray(info.get(f"_{key}", True), bool)
        return numbers

    def doubts(self) -> list[str]:
        """Returns a sentence for each key that has given no number so far."""
        return [self._doubt(key, value) for key, value in self._waiting.items()]

    def _column(self, key: str, values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        if not PLAIN.issuperset(map(type, values)):
            values = list(map(self._number, repeat(key), values))
        given = np.fromiter(map(is_not, values, repeat(None)), bool, len(values))
        if key in self._waiting and given.any():
            del self._waiting[key]
        return np.where(given, np.array(values, float), 0.0), given

    def _number(self, key: str, value: Any) -> float | None:
        """Returns a value as a number, or None.

        A number may also be a flag, or an array, a tensor or a list with one entry.
        """
        if value is None:
            return None
        try:
            one = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
            if hasattr(one, "item"):
                one = one.item()
            number = float(+one)  # The plus refuses text, which float() would parse.
        except (RuntimeError, TypeError, ValueError):
            if self._waiting.get(key) == "":
                self._waiting[key] = f"{value!r:.60}"
            return None
        self._waiting.pop(key, None)
        return number

    def _look_at(self, info: dict[Any, Any]) -> None:
        if self._waiting and len(self._seen) < MAX_KEYS:
            self._seen.update(map(str, info))

    def _doubt(self, key: str, value: str) -> str:
        if value:
            return (
                f"env.info_keys names {key}, which is {value} and not one number, so its column stays empty."
            )
        close = difflib.get_close_matches(key, self._seen, 1)
        if close:
            hint = f"Did you mean {close[0]}?"
        else:
            hint = f"It had: {', '.join(sorted(self._seen)) or 'nothing'}."
        return f"env.info_keys names {key}, which the env's info never had in the probe. {hint}"
