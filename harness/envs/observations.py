"""From whatever an env returns to flat, checked arrays of its declared space."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.spec import Part
from harness.errors import EnvFault
from harness.replay.observations import Observation

MIN_IMAGE_SIDE = 16
FEW = 64


@dataclass(frozen=True)
class _Leaf:
    name: str
    path: tuple[Any, ...]
    part: Part
    dtype: np.dtype
    start: Any = 0

    def find(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError, ValueError) as error:
            raise EnvFault(f"{self.name} is missing or is no array of numbers ({error})") from error
        return observation

    def check(self, value: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """`rows` has the number of envs, if the value is a batch."""
        try:
            raw = np.asarray(value)
            if raw.dtype.kind not in "biuf":
                raise TypeError(f"it is {value!r:.80}")
        except (LookupError, TypeError, ValueError) as error:
            raise EnvFault(f"{self.name} is missing or is no array of numbers ({error})") from error
        if raw.shape != (shape := rows + self.part.shape):
            is_batch = raw.shape[: len(rows)] == rows
            if not is_batch or raw.squeeze().shape != tuple(side for side in shape if side != 1):
                raise EnvFault(f"{self.name} has the shape {raw.shape}, and its space has {shape}")
            raw = raw.reshape(shape)
        # Always a copy: envs reuse their buffers. A sequence has just been copied.
        array = raw.astype(self.dtype, order="C", copy=not isinstance(value, tuple | list))
        if self.dtype.kind == "f":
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
            raise EnvFault(f"{self.name}{list(index) or ''} is {raw[index]}{why}")


class ObservationReader:
    def __init__(self, space: spaces.Space[Any]) -> None:
        self._leaves = list(_leaves(space, ()))
        self.parts = {leaf.name: leaf.part for leaf in self._leaves}
        self.paths = [leaf.path for leaf in self._leaves]
        if not self.parts:
            raise EnvFault("The env's observation space is empty.")
        is_small = isinstance(space, spaces.Box) and len(space.shape) == 1 and space.shape[0] <= FEW
        self._small_vector = (space.shape, space.dtype) if is_small else None

    def read(self, observation: Any) -> Observation:
        # The usual case, at a third of the cost: Python sums a few numbers sooner than NumPy checks them.
        is_usual = (
            type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._small_vector
        )
        if is_usual and math.isfinite(sum(observation.tolist())):
            return {"observation": observation.copy()}
        return {leaf.name: leaf.check(leaf.find(observation)) for leaf in self._leaves}

    def find(self, observation: Any) -> list[Any]:
        """Each part, as the env gave it."""
        return [leaf.find(observation) for leaf in self._leaves]

    def check(self, parts: Sequence[Any], rows: tuple[int, ...] = ()) -> Observation:
        """`rows` has the number of envs, if each part is a batch."""
        return {leaf.name: leaf.check(part, rows) for leaf, part in zip(self._leaves, parts, strict=True)}

    def blank(self) -> Observation:
        return {name: np.zeros(part.shape, part.dtype) for name, part in self.parts.items()}

    def interface(self) -> dict[str, Any]:
        paths = {
            leaf.name: [key if type(key) is int else str(key) for key in leaf.path] for leaf in self._leaves
        }
        return {"paths": paths, "starts": {leaf.name: np.ravel(leaf.start).tolist() for leaf in self._leaves}}


def _leaves(space: spaces.Space[Any], path: tuple[Any, ...]) -> Iterator[_Leaf]:
    name = "observation" + "".join(f"[{key!r}]" for key in path)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        part = Part(shape=counts.shape, dtype="int64", categories=tuple(counts.ravel().tolist()))
        yield _Leaf(name, path, part, np.dtype("int64"), space.start)
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        if math.prod(space.shape):
            yield _Leaf(name, path, _array_part(space), np.dtype(space.dtype))
    else:
        raise EnvFault(
            f"{name} has the space {space!r:.80}, which has no fixed array shape. Use Gymnasium's Box, "
            "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )


def _array_part(space: spaces.Box | spaces.MultiBinary) -> Part:
    image, scale = _as_image(space.shape, space.dtype == np.uint8), 1.0
    if isinstance(space, spaces.Box) and (image or space.dtype == np.uint8):
        largest = max(abs(float(space.low.min())), abs(float(space.high.max())))
        scale = 1 / largest if 0 < largest <= 2**16 else 1.0
    return Part(shape=space.shape, dtype=np.dtype(space.dtype).name, image=image, scale=scale)


def _as_image(shape: tuple[int, ...], is_bytes: bool) -> tuple[int, int, int, int] | None:
    """The channels are on whichever end is shorter. A plain matrix is an image only if it is of bytes."""
    if len(shape) < 2 or (len(shape) == 2 and not is_bytes):
        return None
    if len(shape) == 2 or shape[-1] > shape[-3]:
        shape = (*shape, 1)
    *planes, height, width, channels = shape
    return (math.prod(planes), height, width, channels) if min(height, width) >= MIN_IMAGE_SIDE else None
