"""One config on its way to ours: its keys, the settings that they have become, and what became of each."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeGuard

from harness.config import literals
from harness.config.problems import Problems
from harness.host.importing.values import Code, has_code, printable, shown

IS_CODE = "only running the code would give its value"
LARGEST = 1e15
# For a class that the user has yet to name. Hydra's `???` would leave a preset's own value in place.
NO_CLASS = "your_module:YourClass"
# For a file that says nowhere how long to train.
USUAL_STEPS = 1_000_000


@dataclass(frozen=True)
class Finding:
    """What became of some keys. A key that the file lacks is here too, if its library's default matters."""

    keys: tuple[str, ...]
    given: str  # the keys with their values
    outcome: str


class Translation:
    """Keys are dotted, on both sides. The readers return a key's value, or else its library's default."""

    def __init__(self, values: Mapping[Any, Any], whole: Iterable[str], steps: int | None) -> None:
        """The keys in `whole` keep their dicts. `steps` is a length of run that overrides the file's."""
        self.given: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}
        self.groups: dict[str, str] = {}
        self.settings: dict[str, Any] = {}
        self.translated: list[Finding] = []
        self.not_needed: list[Finding] = []
        self.without_equal: list[Finding] = []
        self.problems = Problems()
        self.refused: set[str] = set()  # the keys whose values were bad, and have stand-ins
        self.origins: dict[str, tuple[str, ...]] = {}  # the file's keys behind each of ours
        self.steps = steps
        self.has_pictures = False  # as far as the file tells
        self._whole = set(whole)
        self._reported: set[str] = set()
        self.take_in("", self._without_grids(values, ""))

    def take_in(self, prefix: str, values: Mapping[Any, Any]) -> None:
        """Adds nested values to those that are given."""
        for name, value in values.items():
            key = f"{prefix}{name}"
            if isinstance(value, dict) and value and key not in self._whole:
                self.take_in(f"{key}.", value)
            else:
                self.given[key] = value

    def spelling(self, *keys: str) -> str:
        """Returns the first of a setting's names that the file has a value for, or else the first."""
        present = [key for key in keys if self.given.get(key) is not None] or [keys[0]]
        for other in present[1:]:
            self.skip(other, why=f"{present[0]} takes its place")
        if keys[0] in self.defaults:
            self.defaults.setdefault(present[0], self.defaults[keys[0]])
        return present[0]

    def within(self, prefix: str) -> list[str]:
        """Returns the given keys that begin so, and that nothing has been said of."""
        return [key for key in self.given if key.startswith(prefix) and key not in self._reported]

    def value(self, key: str) -> Any:
        if has_code(self.given.get(key)):
            self.lacks(key, why=f"{IS_CODE}, so the default stands")
            del self.given[key]
        return self.given.get(key, self.defaults.get(key))

    def number(self, key: str) -> Any:
        return self._checked(key, is_finite, "a number")

    def count(self, key: str, least: int = 0) -> Any:
        value = self._checked(key, lambda each: is_count(each, least), f"a whole number from {least} up")
        return int(value) if is_finite(value) else value

    def flag(self, key: str) -> bool:
        return bool(self._checked(key, lambda each: each in (True, False), "true or false"))

    def sizes(self, key: str) -> list[int]:
        return list(map(int, self._checked(key, are_sizes, "a list of sizes, such as [64, 64]") or []))

    def schedule(self, key: str) -> Any:
        """Returns a number, or [step, value] points."""
        value = self._checked(key, _is_schedule, "a number, or points such as [[0, 0.001], [50000, 0]]")
        return [[int(step), each] for step, each in value] if isinstance(value, list | tuple) else value

    def arguments(self, values: Any, key: str) -> Any:
        """Returns an env's or a wrapper's arguments as a config holds them, without those that it cannot."""
        if isinstance(values, Code):
            self.lacks(key, why=f"{IS_CODE}. It is left out")
            return {}
        if not isinstance(values, dict):
            self.problems.add([f"{key}={shown(values)}: must hold keys of its own."])
            return {}
        kept = {}
        for name, value in values.items():
            if _is_data({name: value}):
                kept[name] = _as_argument(value)
                continue
            why = IS_CODE if has_code(value) else "a config would not keep it as the plain data that it is"
            inner = printable(f"{key}.{name}")
            self.without_equal.append(Finding((inner,), f"{inner}={shown(value)}", f"{why}. It is left out"))
        return kept

    def put(self, ours: Mapping[str, Any], *keys: str, note: str = "") -> None:
        """Sets our keys to what those of the file mean."""
        self.settings |= ours
        self.origins |= dict.fromkeys(ours, keys)
        self._report(self.translated, keys, _typed(ours) + (f" ({note})" if note else ""))

    def copy(self, read: Callable[[str], Any], pairs: Mapping[str, str]) -> None:
        """Translates keys that have only another name. `pairs` has ours for each of theirs."""
        for theirs, ours in pairs.items():
            self.put({ours: read(theirs)}, theirs)

    def skip(self, *keys: str, why: str) -> None:
        """Says why those of these keys that are given are not needed."""
        for key in keys:
            if key in self.given and key not in self._reported:
                self._report(self.not_needed, (key,), why)

    def lacks(self, *keys: str, why: str, nearest: Mapping[str, Any] | None = None) -> None:
        """Says that these keys have no equal, and sets what comes nearest."""
        if nearest:
            self.settings |= nearest
            self.origins |= dict.fromkeys(nearest, keys)
            why += f". The nearest is {_typed(nearest)}"
        self._report(self.without_equal, keys, why)

    def differs(self, what: str, why: str) -> None:
        """Says that something has no equal which the file's library does without any key."""
        self.without_equal.append(Finding((), what, why))

    def settle_steps(self, steps: int | None, *keys: str, note: str = "") -> int:
        """Sets the length of the run, unless the command has, and returns it."""
        if self.steps:
            self.skip(*keys, why="the command gives train.steps")
        elif steps:
            self.put({"train.steps": steps}, *keys, note=note)
        else:
            self.settings["train.steps"] = USUAL_STEPS
            self.differs("the length of the run", f"the file gives no steps, so train.steps={USUAL_STEPS}")
        return self.steps or steps or USUAL_STEPS

    def finish(
        self, not_needed: Mapping[str, str], off: Mapping[str, tuple[Any, ...]], lacking: Mapping[str, str]
    ) -> None:
        """Reports each key that is left.

        `not_needed` and `lacking` have patterns of keys for each reason. `off` has the values at which a key
        does nothing.
        """
        for key in self.within(""):
            value = self.given[key]
            reason = _reason(key, not_needed)
            if reason:
                self.skip(key, why=reason)
            elif value is None or value in ({}, [], *off.get(key, ())):
                self.skip(key, why="with this value, it does nothing")
            else:
                unknown = IS_CODE if has_code(value) else "no setting of ours is known to match it"
                self.lacks(key, why=_reason(key, lacking) or unknown)

    def _checked(self, key: str, fits: Callable[[Any], bool], what: str) -> Any:
        """Returns the default for a null, and notes a problem for a value that does not fit."""
        value = self.value(key)
        if value is not None and fits(value):
            return value
        if value is not None:
            self.problems.add([f"{key}={shown(value)}: must be {what}."])
            self.refused.add(key)
        return self.defaults.get(key)

    def _report(self, findings: list[Finding], keys: tuple[str, ...], outcome: str) -> None:
        self._reported.update(keys)
        pieces = []
        for key in keys:
            if key in self.given:
                pieces.append(f"{printable(key)}={shown(self.given[key])}")
            else:
                pieces.append(f"{key}={shown(self.defaults.get(key))} (default)")
        findings.append(Finding(keys, ", ".join(pieces) or "always", printable(outcome)))

    def _without_grids(self, value: Any, key: str) -> Any:
        """Returns the values with the first of each grid search in its place."""
        if not isinstance(value, dict):
            return value
        choices = value.get("grid_search")
        if key and len(value) == 1 and isinstance(choices, list) and choices:
            if len(choices) > 1:
                why = "an experiment has one value, so the first is taken. Sweep over the others with -m"
                self.without_equal.append(Finding((key,), f"{printable(key)}={shown(value)}", why))
            return self._without_grids(choices[0], key)
        prefix = key and f"{key}."
        return {name: self._without_grids(each, f"{prefix}{name}") for name, each in value.items()}


def is_finite(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) < (LARGEST if type(value) is int else math.inf)


def is_count(value: Any, least: int = 1) -> bool:
    return is_finite(value) and least <= value < LARGEST and value == int(value)


def are_sizes(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(is_count, value))


def rounded(number: float) -> float:
    """Returns a number that was worked out, without the digits that mean nothing."""
    return float(f"{number:.6g}")


def _is_schedule(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return is_finite(value)
    are_pairs = all(isinstance(each, list | tuple) and len(each) == 2 for each in value)
    return bool(value) and are_pairs and all(is_count(step, 0) and is_finite(each) for step, each in value)


def _is_data(value: Any) -> bool:
    """Says whether a config would give the value back as it is, and take nothing in it for an instruction."""
    if isinstance(value, dict):
        has_plain_keys = all(isinstance(name, str) and name != "_target_" for name in value)
        return has_plain_keys and not literals.is_one_value(value) and all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or (isinstance(value, bool | int | float | str) and value != "???")


def _as_argument(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_argument(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_argument, value))
    if isinstance(value, tuple):
        return {literals.TUPLE: list(map(_as_argument, value))}
    return {literals.TEXT: value} if value == "None" else value


def _typed(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in settings.items())


def _reason(key: str, patterns_by_reason: Mapping[str, str]) -> str | None:
    for reason, patterns in patterns_by_reason.items():
        if any(fnmatchcase(key, each) or fnmatchcase(key, f"{each}.*") for each in patterns.split()):
            return reason
    return None
