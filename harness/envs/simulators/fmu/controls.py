"""The FMU's inputs as an action space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.simulators.fmu.variables import Variable, Variables, by_name, require_distinct
from harness.errors import CannotMakeEnv

MAX_CHOICES = 4096  # of one entry


class Entries:
    """Some inputs, side by side in one flat array."""

    def __init__(self, ranges: Mapping[Variable, tuple[np.ndarray, np.ndarray]]) -> None:
        self._variables = list(ranges)
        self._names = [each.name for each in ranges]
        self.low = np.concatenate([low for low, _ in ranges.values()])
        self.high = np.concatenate([high for _, high in ranges.values()])
        self._are_real_scalars = all(each.is_real and not each.shape for each in ranges)

    def named(self, action: Any) -> dict[str, Any]:
        # A bound that was rounded to float32 may lie just outside the range.
        entries = np.minimum(np.maximum(np.ravel(action), self.low), self.high)
        if self._are_real_scalars:
            return dict(zip(self._names, entries.tolist(), strict=True))
        values = {}
        start = 0
        for variable in self._variables:
            own = entries[start : start + variable.size]
            values[variable.name] = variable.shaped(own if variable.is_real else np.rint(own))
            start += variable.size
        return values


class Controls:
    """Real inputs make a Box, and the others are choices. With both kinds, an action is a pair of the two.

    With `continuous`, all inputs are in the Box, and those that are not real are rounded.
    """

    def __init__(self, variables: Variables, given: Any, *, continuous: bool) -> None:
        ranges = _ranges(variables, given)
        self.variables = list(ranges)
        numbers = {each: limits for each, limits in ranges.items() if each.is_real or continuous}
        choices = {each: limits for each, limits in ranges.items() if each not in numbers}
        self._parts: list[Entries] = []
        parts: list[spaces.Space[Any]] = []
        if numbers:
            self._parts.append(Entries(numbers))
            parts.append(_box(self._parts[-1]))
        if choices:
            self._parts.append(Entries(choices))
            parts.append(_choices(self._parts[-1]))
        self.space = spaces.Tuple(parts) if len(parts) > 1 else parts[0]

    def named(self, action: Any) -> dict[str, Any]:
        """Returns the value that an action gives each input."""
        if len(self._parts) == 1:
            return self._parts[0].named(action)
        numbers, choices = self._parts
        return numbers.named(action[0]) | choices.named(action[1])


def _ranges(variables: Variables, given: Any) -> dict[Variable, tuple[np.ndarray, np.ndarray]]:
    if given is None:
        given = variables.with_causality("input")
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple):
        pairs = [(name, None) for name in given]
    else:
        pairs = list(by_name("inputs", given).items())
    if not pairs:
        raise CannotMakeEnv(
            "The agent has nothing to set. Name an input or a tunable parameter in env.kwargs.inputs."
        )
    what = "numeric input or tunable parameter of the FMU"
    found = [variables.find("inputs", name, what, _can_be_set) for name, _ in pairs]
    require_distinct("The names in env.kwargs.inputs", found)
    return {
        each: each.checked_range("inputs", limits) for each, (_, limits) in zip(found, pairs, strict=True)
    }


def _can_be_set(variable: Variable) -> bool:
    return variable.is_number and (variable.causality == "input" or variable.is_tunable)


def _box(entries: Entries) -> spaces.Box:
    return spaces.Box(entries.low.astype(np.float32), entries.high.astype(np.float32))


def _choices(entries: Entries) -> spaces.Space[Any]:
    counts = entries.high - entries.low + 1
    if counts.max() > MAX_CHOICES:
        raise CannotMakeEnv(
            f"An integer input has {counts.max():,.0f} values, and the limit is {MAX_CHOICES:,}. "
            "Give it a smaller range in env.kwargs.inputs, or set env.kwargs.continuous=true."
        )
    if len(counts) == 1:
        return spaces.Discrete(int(counts[0]), start=int(entries.low[0]))
    return spaces.MultiDiscrete(counts.astype(np.int64), start=entries.low.astype(np.int64))
