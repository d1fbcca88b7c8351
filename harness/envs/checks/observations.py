"""Turns whatever an env returns into flat, checked arrays of its declared space."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.config.schema import EnvConfig
from harness.envs.checks import pictures
from harness.envs.spec import MASK, Bounds, Interface, Part
from harness.errors import CannotMakeEnv, EnvFault
from harness.replay.observations import Observation

MAX_SMALL_VECTOR = 64  # Up to this many numbers, Python checks a vector faster than NumPy does.
MOST_BOUNDS = 4096  # that are noted one by one, since a run's record holds them as text


@dataclass(frozen=True)
class _Leaf:
    """One array of an observation, and the keys that lead to it."""

    name: str
    path: tuple[Any, ...]
    part: Part
    dtype: np.dtype
    start: Any = 0
    limits: tuple[float, float] | None = None
    zeroed: tuple[int, ...] = ()

    def find(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError, ValueError) as error:
            raise EnvFault(f"{self.name} is missing or is no array of numbers ({error})") from error
        return observation

    def check(self, value: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """Returns a checked copy in the space's dtype.

        `rows` has the number of envs, if the value is a batch.
        """
        try:
            raw = np.asarray(value)
            if raw.dtype.kind not in "biuf":
                raise TypeError(f"it is {value!r:.80}")
        except (LookupError, TypeError, ValueError) as error:
            raise EnvFault(f"{self.name} is missing or is no array of numbers ({error})") from error
        shape = rows + self.part.shape
        if raw.shape != shape:
            is_batch = raw.shape[: len(rows)] == rows
            if not is_batch or raw.squeeze().shape != tuple(side for side in shape if side != 1):
                raise EnvFault(f"{self.name} has the shape {raw.shape}, and its space has {shape}")
            raw = raw.reshape(shape)
        if self.limits:
            raw = np.clip(raw, *self.limits)
        if self.zeroed:
            raw = raw.copy()
            raw[..., self.zeroed] = 0
        # Always a copy: envs reuse their buffers. A sequence has just been copied.
        array = raw.astype(self.dtype, order="C", copy=not isinstance(value, tuple | list))
        if self.dtype.kind == "f":
            is_small = not rows and array.size <= MAX_SMALL_VECTOR
            if not (is_small and math.isfinite(sum(array.ravel().tolist()))):
                self._require(np.isfinite(array), raw, "")
        elif raw.dtype != self.dtype:
            self._require(array == raw, raw, f", which its space's {self.dtype} cannot hold")
        if self.part.categories:
            array = np.asarray(array - self.start, self.dtype)
            counts = np.reshape(self.part.categories, self.part.shape)
            self._require((array >= 0) & (array < counts), raw, ", which is outside its space")
        return array

    def _require(self, good: np.ndarray, raw: np.ndarray, why: str) -> None:
        if not good.all():
            index = tuple(np.argwhere(~good)[0].tolist()) if raw.ndim else ()
            if not why and not np.isnan(raw[index]):
                limit = f"{{{_dotted(self.path)}:LIMIT}}" if self.path else "LIMIT"
                why = f". If that stands for a far reading, set env.clip_observations={limit}"
            raise EnvFault(f"{self.name}{list(index) or ''} is {raw[index]}{why}")


def checker_for(name: str, part: Part, interface: Interface) -> Callable[[Any, tuple[int, ...]], np.ndarray]:
    """Returns the check that an env gives one part of its observations, for values from elsewhere."""
    start = np.resize(interface.starts[name], part.shape) if part.categories else 0
    zeroed = tuple(interface.zeroed.get(name, ()))
    path = tuple(interface.paths[name])
    return _Leaf(name, path, part, np.dtype(part.dtype), start, interface.limits.get(name), zeroed).check


class ObservationReader:
    def __init__(self, space: spaces.Space[Any], config: EnvConfig, *, hides_mask: bool = True) -> None:
        hidden = {MASK} if config.action_mask and hides_mask else set()
        walk = _Walk(config, hidden)
        self.space = walk.through(space, ())  # less what is left out
        self._leaves = walk.leaves
        self._spaces = walk.spaces
        walk.require_all_met()
        self.parts = {leaf.name: leaf.part for leaf in self._leaves}
        self.paths = [leaf.path for leaf in self._leaves]
        pictures.require_settings_obeyed(self.parts, config)
        if not self.parts:
            exception = ", but for what is left out" if walk.met else ""
            raise EnvFault(f"The env's observation space is empty{exception}.")
        self.small_vector = None  # the shape and dtype of an observation that needs only the quick check
        is_small = (
            isinstance(space, spaces.Box) and len(space.shape) == 1 and space.shape[0] <= MAX_SMALL_VECTOR
        )
        if is_small and not (walk.met or config.clip_observations):
            self.small_vector = (space.shape, space.dtype)

    def read(self, observation: Any) -> Observation:
        # The usual case, at a third of the cost: Python sums a few numbers sooner than NumPy checks them.
        is_usual = (
            type(observation) is np.ndarray and (observation.shape, observation.dtype) == self.small_vector
        )
        if is_usual and math.isfinite(sum(observation.tolist())):
            return {"observation": observation.copy()}
        return {leaf.name: leaf.check(leaf.find(observation)) for leaf in self._leaves}

    def find(self, observation: Any) -> list[Any]:
        """Returns each part, as the env gave it."""
        return [leaf.find(observation) for leaf in self._leaves]

    def check(self, parts: Sequence[Any], rows: tuple[int, ...] = ()) -> Observation:
        """Returns checked copies of the parts. `rows` has the number of envs, if each part is a batch."""
        return {leaf.name: leaf.check(part, rows) for leaf, part in zip(self._leaves, parts, strict=True)}

    def interface(self) -> dict[str, Any]:
        paths = {
            leaf.name: [key if type(key) is int else str(key) for key in leaf.path] for leaf in self._leaves
        }
        return {
            "paths": paths,
            "starts": {leaf.name: np.ravel(leaf.start).tolist() for leaf in self._leaves},
            "limits": {leaf.name: leaf.limits for leaf in self._leaves if leaf.limits},
            "zeroed": {leaf.name: leaf.zeroed for leaf in self._leaves if leaf.zeroed},
            "bounds": {name: _bounds(space) for name, space in self._spaces.items()},
        }

    def in_own_units(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns the values of a part, as `read` gave them, in the env's own units."""
        leaf = next(leaf for leaf in self._leaves if leaf.name == name)
        return values + leaf.start if leaf.part.categories else values


class _Walk:
    """Finds a space's leaves, under env.leave_out, env.clip_observations and env.one_hot."""

    def __init__(self, config: EnvConfig, hidden: set[str]) -> None:
        self.leaves: list[_Leaf] = []
        self.spaces: dict[str, spaces.Space[Any]] = {}  # of each leaf that has no categories
        self.met: set[str] = set()  # the names to leave out that the space has
        self._config = config
        self._left_out = {*config.leave_out, *hidden}
        self._names: list[str] = []
        self._clipped: set[str] = set()
        self._has_choices = False

    def through(self, space: spaces.Space[Any], path: tuple[Any, ...]) -> Any:
        """Returns the space as the agent sees it."""
        name = "observation" + "".join(f"[{key!r}]" for key in path)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            kept: Any = [
                (key, self.through(inner, (*path, key))) for key, inner in parts if self._keeps((*path, key))
            ]
            if isinstance(space, spaces.Dict):
                return spaces.Dict(kept)
            return spaces.Tuple([each for _, each in kept])
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._has_choices = True
            counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            categories = None if self._config.one_hot is False else tuple(counts.ravel().tolist())
            part = Part(shape=counts.shape, dtype="int64", categories=categories)
            self.leaves.append(_Leaf(name, path, part, np.dtype("int64"), space.start))
            if not categories:
                self.spaces[name] = spaces.Box(space.start, space.start + counts - 1, counts.shape, np.int64)
            return space
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            return self._array(space, name, path)
        remedy = f"Set env.leave_out=[{_dotted(path)}], or wrap" if path else "Wrap"
        raise CannotMakeEnv(
            f"{name} has the space {space!r:.80}, which has no fixed array shape. {remedy} the env so that "
            "it is Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )

    def require_all_met(self) -> None:
        """Refuses a setting that the walk has found no use for."""
        config = self._config
        if self._names:
            has = f"The observation's parts are: {', '.join(self._names):.300}."
        else:
            has = "The observation is one array."
        for name in config.leave_out:
            if name not in self.met:
                raise CannotMakeEnv(
                    f"env.leave_out names {name}, which is no part, nor an entry of a Box vector. {has}"
                )
        limits = config.clip_observations
        unknown = sorted(limits.keys() - self._clipped) if isinstance(limits, dict) else []
        if unknown:
            raise CannotMakeEnv(
                f"env.clip_observations names {unknown[0]}, which is no Box that the agent sees. {has}"
            )
        if limits and not self._clipped:
            raise CannotMakeEnv(
                "env.clip_observations would do nothing, since no part has floats. To clip whole numbers, "
                f"name their part. {has}"
            )
        if config.one_hot is not None and not self._has_choices:
            raise CannotMakeEnv(
                "env.one_hot would do nothing, since no part of the observation is Discrete or MultiDiscrete."
            )

    def _keeps(self, path: tuple[Any, ...]) -> bool:
        name = _dotted(path)
        self._names.append(name)
        if name in self._left_out:
            self.met.add(name)
            return False
        return True

    def _array(self, space: spaces.Box | spaces.MultiBinary, name: str, path: tuple[Any, ...]) -> Any:
        limits = self._limits(space, _dotted(path)) if isinstance(space, spaces.Box) else None
        if limits and isinstance(space, spaces.Box):
            low, high = (np.clip(each, *limits).astype(space.dtype) for each in (space.low, space.high))
            space = spaces.Box(low, high, dtype=low.dtype.type)
        zeroed = self._entries_left_out(space.shape, _dotted(path))
        if math.prod(space.shape):
            part = pictures.part_of(space, self._config)
            self.leaves.append(_Leaf(name, path, part, np.dtype(space.dtype), 0, limits, zeroed))
            self.spaces[name] = space
        return space

    def _entries_left_out(self, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
        """Returns the entries of this part that env.leave_out names, if it is a vector."""
        if len(shape) != 1:
            return ()
        entries = []
        for left_out in self._left_out:
            owner, _, index = left_out.rpartition(".")
            if owner == name and index.isdecimal() and int(index) < shape[0]:
                self.met.add(left_out)
                entries.append(int(index))
        return tuple(sorted(entries))

    def _limits(self, space: spaces.Box, name: str) -> tuple[float, float] | None:
        """Returns the range that env.clip_observations gives this part, or None."""
        given = self._config.clip_observations
        is_float = np.dtype(space.dtype).kind == "f"
        if isinstance(given, dict):
            limit = given.get(name)
        elif is_float:
            limit = given
        else:
            return None
        if limit is None:
            return None
        self._clipped.add(name)
        low, high = limit if isinstance(limit, tuple) else (-limit, limit)
        if is_float:
            return low, high
        return float(math.ceil(low)), float(math.floor(high))


def _bounds(space: spaces.Space[Any]) -> Bounds:
    if not isinstance(space, spaces.Box):
        return Bounds(are_flags=True)
    return Bounds(low=_as_list(space.low, space.low.min()), high=_as_list(space.high, space.high.max()))


def _as_list(bounds: np.ndarray, widest: np.generic) -> list[int | float | None]:
    if bounds.size > MOST_BOUNDS or (bounds == widest).all():
        bounds = np.asarray(widest)
    return [each + 0 if math.isfinite(each) else None for each in bounds.ravel().tolist()]


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
