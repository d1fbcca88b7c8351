"""Turns Gymnasium's spaces into plain data and back, so that a sidecar can describe its env."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

ARRAY_SPACES: dict[str, Any] = {
    "Box": spaces.Box,
    "Discrete": spaces.Discrete,
    "MultiBinary": spaces.MultiBinary,
    "MultiDiscrete": spaces.MultiDiscrete,
}


def describe(space: spaces.Space[Any]) -> tuple[str, Any]:
    """Returns a space's kind and its arguments. The env's checks must have accepted the space."""
    if isinstance(space, spaces.Dict):
        return "Dict", [(key, describe(inner)) for key, inner in space.items()]
    if isinstance(space, spaces.Tuple):
        return "Tuple", list(map(describe, space))
    if isinstance(space, spaces.Discrete):
        return "Discrete", {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return "MultiDiscrete", {"nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", {"n": space.n}
    assert isinstance(space, spaces.Box)
    return "Box", {"low": space.low, "high": space.high, "dtype": np.dtype(space.dtype).name}


def build(description: tuple[str, Any]) -> spaces.Space[Any]:
    """Returns the space that `describe` described."""
    kind, parts = description
    if kind == "Dict":
        return spaces.Dict([(key, build(inner)) for key, inner in parts])
    if kind == "Tuple":
        return spaces.Tuple(map(build, parts))
    return ARRAY_SPACES[kind](**parts)


def nested(space: spaces.Space[Any], parts: Iterator[np.ndarray]) -> Any:
    """Builds an observation of this space from its flat parts.

    The parts come in the order of the space's leaves, less those that hold nothing.
    """
    if isinstance(space, spaces.Box):
        return next(parts).copy() if space.low.size else space.low
    if isinstance(space, spaces.Dict):
        return {key: nested(inner, parts) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(inner, parts) for inner in space)
    return next(parts) + getattr(space, "start", 0)
