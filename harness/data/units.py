"""Converts between an env's own values and the form in which agents see them. It needs no env."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.checks.actions import writer_for
from harness.envs.checks.observations import checker_for
from harness.envs.spec import MASK, ActionPart, Interface, Spec
from harness.envs.wrapping.conversions import Path, part_at
from harness.errors import EnvFault
from harness.replay.observations import Observation

NO_BOUND = 1e38  # as an Interface writes an infinity
# An action may pass its bounds by this share of their size, as one that was rounded to float32 does.
TOLERANCE = 1e-6


class Units:
    """An env's spaces, rebuilt from what a plan knows of them.

    In the env's own units, an observation is a dict of its parts by their names in the spec, and an action
    is a list of its arrays. Every array has a batch axis. A bad value raises EnvFault.
    """

    def __init__(self, spec: Spec, interface: Interface, *, scales_actions: bool) -> None:
        self.spec = spec
        self.interface = interface
        self.action_parts: Sequence[ActionPart] = interface.nested or [interface]
        self.action_paths: list[Path] = [each.path for each in interface.nested] or [[]]
        self._firsts = [each.first for each in interface.nested] or [0]  # among the agent's columns
        self.action_spaces = list(map(self._action_space, self.action_parts, self._firsts))
        self._checkers = {name: checker_for(name, part, interface) for name, part in spec.inputs.items()}
        self._writers = [writer_for(space, scale=scales_actions) for space in self.action_spaces]

    @cached_property
    def action_space(self) -> spaces.Space[Any]:
        return _space_of(self.action_paths, self.action_spaces)

    @cached_property
    def observation_space(self) -> spaces.Space[Any]:
        names = list(self.spec.inputs)
        return _space_of([self.interface.paths[name] for name in names], list(map(self._part_space, names)))

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        """Returns the lowest and the highest values of each part of an observation."""
        return {name: _bounds_of(self._part_space(name)) for name in self.spec.inputs}

    def read_observations(self, own: Observation) -> Observation:
        """Returns checked observations in the agent's form."""
        seen = {name: check(own[name], own[name].shape[:1]) for name, check in self._checkers.items()}
        if MASK in self.spec.observation:
            if not np.isin(own[MASK], (0, 1)).all():
                raise EnvFault("an action mask has a value that is neither 0 nor 1")
            seen[MASK] = own[MASK].astype(bool)
        return seen

    def write_observations(self, seen: Observation) -> Observation:
        """Returns observations in the env's own units."""
        own = dict(seen)
        for name, part in self.spec.inputs.items():
            if part.categories:
                own[name] = seen[name] + self._starts(name)
        return own

    def nested_observation(self, own: Observation) -> Any:
        """Returns an observation's parts in the dicts and tuples in which the env gives them."""
        names = list(self.spec.inputs)
        return nested([self.interface.paths[name] for name in names], [own[name] for name in names])

    def arrays_of(self, action: Any) -> list[np.ndarray]:
        """Returns one action, as the env takes it, as a batch of one."""
        arrays = []
        for path, part in zip(self.action_paths, self.action_parts, strict=True):
            try:
                value = part_at(action, path)
                array = np.asarray(value.numpy(force=True) if hasattr(value, "requires_grad") else value)
                arrays.append(array.reshape(1, *part.action_shape))
            except (LookupError, TypeError, ValueError):
                raise EnvFault(f"the env takes {self.spec.actions.space}") from None
        return arrays

    def are_outside(self, own: list[np.ndarray]) -> np.ndarray:
        """Says of each action whether any of its numbers passes its bounds."""
        outside = np.zeros(len(own[0]), bool)
        for array, space, part in zip(own, self.action_spaces, self.action_parts, strict=True):
            if isinstance(space, spaces.Box):
                flat = array.reshape(len(array), -1)
                low = part.low - TOLERANCE * (np.abs(part.low) + part.scale)
                high = part.high + TOLERANCE * (np.abs(part.high) + part.scale)
                outside |= ((flat < low) | (flat > high)).any(axis=1)
        return outside

    def read_actions(self, own: list[np.ndarray]) -> np.ndarray:
        """Returns checked actions in the agent's form. Numbers are clipped to their bounds."""
        spec = self.spec.actions
        count = len(own[0])
        actions = np.empty((count, math.prod(spec.shape)), spec.dtype)
        for array, part, first in zip(own, self.action_parts, self._firsts, strict=True):
            if array.dtype.kind not in "biuf":
                raise EnvFault(f"an action is no number, and the env takes {spec.space}")
            flat = array.reshape(count, -1).astype(np.float64)
            self._require(np.isfinite(flat), flat)
            columns = slice(first, first + flat.shape[1])
            counts = spec.choices[columns]
            if counts:
                chosen = flat - part.offset
                self._require((chosen == chosen.round()) & (chosen >= 0) & (chosen < counts), flat)
                actions[:, columns] = chosen
            else:
                scale = np.where(part.scale, part.scale, 1)  # It is 0 where both bounds are the same.
                actions[:, columns] = (flat.clip(part.low, part.high) - part.offset) / scale
        return actions.reshape(count, *spec.shape)

    def write_actions(self, actions: np.ndarray) -> list[np.ndarray]:
        """Returns the agent's actions as the env got them."""
        flat = actions.reshape(len(actions), -1)
        own = []
        for writer, first in zip(self._writers, self._firsts, strict=True):
            shape = writer.spec.shape
            columns = flat[:, first : first + math.prod(shape)].astype(writer.spec.dtype)
            own.append(writer.write_batch(columns.reshape(-1, *shape)))
        return own

    def _require(self, is_good: np.ndarray, flat: np.ndarray) -> None:
        if not is_good.all():
            row = flat[is_good.all(axis=1).argmin()]
            raise EnvFault(f"an action is {row.tolist()!s:.200}, and the env takes {self.spec.actions.space}")

    def _action_space(self, part: ActionPart, first: int) -> spaces.Space[Any]:
        shape = part.action_shape
        dtype = np.dtype(part.action_dtype).type
        counts = self.spec.actions.choices[first : first + math.prod(shape)]
        if not counts:
            bounds = np.array([part.low, part.high])
            bounds = np.where(np.abs(bounds) >= NO_BOUND, np.copysign(np.inf, bounds), bounds)
            return _box(bounds[0].tolist(), bounds[1].tolist(), shape, dtype)
        if dtype is np.int8 and set(counts) == {2}:
            return _flags(shape)
        return _choices(counts, part.offset, shape, dtype)

    def _starts(self, name: str) -> np.ndarray:
        return np.resize(self.interface.starts[name], self.spec.observation[name].shape)

    def _part_space(self, name: str) -> spaces.Space[Any]:
        part = self.spec.observation[name]
        dtype = np.dtype(part.dtype).type
        if part.categories:
            return _choices(part.categories, self._starts(name), part.shape, dtype)
        bounds = self.interface.bounds.get(name)
        if not bounds:  # An older run has not noted them.
            return _box([-np.inf], [np.inf], part.shape, dtype)
        if bounds.are_flags:
            return _flags(part.shape)
        low = [-np.inf if each is None else each for each in bounds.low]
        high = [np.inf if each is None else each for each in bounds.high]
        return _box(low, high, part.shape, dtype)


def nested(
    paths: Sequence[Path],
    leaves: Sequence[Any],
    as_tuple: Callable[[Any], Any] = tuple,
    as_dict: Callable[[Any], Any] = dict,
) -> Any:
    """Puts each leaf at its path. A tuple that lacks an entry becomes a dict, so that no index moves."""
    if not paths[0]:
        return leaves[0]
    items = []
    for key in dict.fromkeys(path[0] for path in paths):
        places = [place for place, path in enumerate(paths) if path[0] == key]
        inner_paths = [paths[place][1:] for place in places]
        items.append((key, nested(inner_paths, [leaves[place] for place in places], as_tuple, as_dict)))
    if [key for key, _ in items] == list(range(len(items))):
        return as_tuple([inner for _, inner in items])
    return as_dict(items)


def _space_of(paths: Sequence[Path], leaves: Sequence[spaces.Space[Any]]) -> spaces.Space[Any]:
    def with_text_keys(items: list[tuple[Any, Any]]) -> spaces.Dict:
        return spaces.Dict([(str(key), inner) for key, inner in items])

    return nested(paths, leaves, spaces.Tuple, with_text_keys)


def _bounds_of(space: spaces.Space[Any]) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, np.add(space.start, space.nvec) - 1
    return 0, 1


def _box(low: list[float], high: list[float], shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    """Returns a Box from flat bounds, or from one number for all entries."""
    if np.dtype(dtype).kind != "f":
        lowest, highest = (0, 1) if dtype is np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low = [max(each, lowest) for each in low]
        high = [min(each, highest) for each in high]
    return spaces.Box(
        np.resize(np.array(low, dtype), shape), np.resize(np.array(high, dtype), shape), shape, dtype
    )


def _flags(shape: tuple[int, ...]) -> spaces.MultiBinary:
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else list(shape))


def _choices(counts: Sequence[int], starts: Any, shape: tuple[int, ...], dtype: Any) -> spaces.Space[Any]:
    first_values = np.reshape(starts, shape).astype(dtype)
    if not shape:
        return spaces.Discrete(counts[0], start=int(first_values))
    return spaces.MultiDiscrete(np.reshape(counts, shape), dtype, start=first_values)
