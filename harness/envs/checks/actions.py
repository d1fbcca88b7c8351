"""From an agent's action to one in the env's own space."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.spec import Actions
from harness.errors import EnvFault

Path = tuple[Any, ...]


class ActionWriter:
    """For a space that is one array."""

    def __init__(self, space: spaces.Space[Any], *, scale: bool = True) -> None:
        """Without `scale`, numbers come in the env's own units, and are only clipped."""
        self._space = space
        self.spec = _describe(space)
        self._first = int(space.start) if isinstance(space, spaces.Discrete) else None
        if isinstance(space, spaces.Box):
            if not scale:
                self.spec = self.spec.model_copy(update={"dtype": np.result_type(space.dtype, "f4").name})
            bounded = _bounded(space) & scale
            low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
            self._middle, self._reach = low / 2 + high / 2, high / 2 - low / 2

    def write(self, action: np.ndarray) -> Any:
        return int(action) + self._first if self._first is not None else self._arrays(action, ())

    def write_each(self, actions: np.ndarray) -> list[Any]:
        """`write` of each row."""
        batch = self.write_batch(actions)
        return batch.tolist() if self._first is not None else list(map(np.array, batch))

    def write_batch(self, actions: np.ndarray) -> np.ndarray:
        return actions + self._first if self._first is not None else self._arrays(actions, actions.shape[:1])

    def interface(self) -> dict[str, Any]:
        space, size = self._space, math.prod(self.spec.shape)
        numbers: dict[str, Any] = {
            "offset": getattr(space, "start", 0),
            "scale": 1,
            "low": -np.inf,
            "high": np.inf,
        }
        if isinstance(space, spaces.Box):
            numbers = {"offset": self._middle, "scale": self._reach, "low": space.low, "high": space.high}
        lists = {
            name: np.resize(np.clip(np.asarray(each, float), -1e38, 1e38), size).tolist()
            for name, each in numbers.items()
        }
        return {"action_shape": space.shape, "action_dtype": np.dtype(space.dtype).name, **lists}

    def _arrays(self, actions: np.ndarray, rows: tuple[int, ...]) -> np.ndarray:
        space = self._space
        actions = actions.reshape(rows + (space.shape or ()))
        if isinstance(space, spaces.Box):
            scaled = self._middle + self._reach * actions
            scaled = np.rint(scaled) if np.dtype(space.dtype).kind != "f" else scaled
            return np.asarray(np.clip(scaled, space.low, space.high), space.dtype)
        return (actions + getattr(space, "start", 0)).astype(space.dtype)


class NestedWriter:
    """For a Tuple or a Dict. The agent's action has all of its choices first, and then all of its numbers."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space, leaves = space, [(path, ActionWriter(leaf)) for path, leaf in _leaves(space, ())]
        self._leaves: dict[Path, tuple[ActionWriter, slice]] = {}
        size = 0
        for path, writer in sorted(leaves, key=lambda leaf: not leaf[1].spec.choices):
            self._leaves[path] = writer, slice(size, size := size + math.prod(writer.spec.shape))
        if not size:
            raise EnvFault("The env's action space is empty.")
        self._paths = [path for path, _ in leaves]
        self.choice_paths = [path for path, writer in leaves if writer.spec.choices]
        choices = tuple(count for _, writer in leaves for count in writer.spec.choices)
        self.spec = Actions(
            shape=(size,),
            dtype="int64" if len(choices) == size else "float32",
            kind="multi_discrete" if len(choices) == size else "mixed" if choices else "continuous",
            choices=choices,
            bounded=all(writer.spec.bounded for _, writer in leaves),
            space=f"{space!r:.120}",
        )

    def write(self, action: np.ndarray) -> Any:
        return _nested(
            self._space, (writer.write(part[0, ...]) for writer, part in self._split(action[None]))
        )

    def write_each(self, actions: np.ndarray) -> list[Any]:
        columns = [writer.write_each(part) for writer, part in self._split(actions)]
        return [_nested(self._space, iter(row)) for row in zip(*columns, strict=True)]

    def write_batch(self, actions: np.ndarray) -> Any:
        return _nested(self._space, (writer.write_batch(part) for writer, part in self._split(actions)))

    def interface(self) -> dict[str, Any]:
        def describe(path: Path, writer: ActionWriter, columns: slice) -> dict[str, Any]:
            keys = [key if type(key) is int else str(key) for key in path]
            return writer.interface() | {
                "path": keys,
                "first": columns.start,
                "is_continuous": not writer.spec.choices,
            }

        return {"nested": [describe(path, *self._leaves[path]) for path in self._paths]}

    def _split(self, actions: np.ndarray) -> Iterator[tuple[ActionWriter, np.ndarray]]:
        for writer, columns in map(self._leaves.__getitem__, self._paths):
            yield writer, actions[:, columns].astype(writer.spec.dtype).reshape(-1, *writer.spec.shape)


def writer_for(space: spaces.Space[Any], *, scale: bool) -> ActionWriter | NestedWriter:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return ActionWriter(space, scale=scale)
    if not scale:
        raise EnvFault(
            f"run.envs() takes one array of actions, and the env takes {space!r:.120}. Wrap it so that it "
            "takes a Box or a MultiDiscrete, or use agent=ppo or agent=custom."
        )
    return NestedWriter(space)


def _leaves(space: spaces.Space[Any], path: Path) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, space


def _nested(space: spaces.Space[Any], parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(inner, parts) for key, inner in space.items()}
    return tuple(_nested(inner, parts) for inner in space) if isinstance(space, spaces.Tuple) else next(parts)


def _describe(space: spaces.Space[Any]) -> Actions:
    text = f"{space!r:.120}"
    if isinstance(space, spaces.Discrete):
        return Actions(shape=(), dtype="int64", kind="discrete", choices=(int(space.n),), space=text)
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        counts = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel().tolist()
        return Actions(shape=(len(counts),), dtype="int64", kind="multi_discrete", choices=counts, space=text)
    if isinstance(space, spaces.Box):
        shape, bounded = (math.prod(space.shape),), bool(_bounded(space).all())
        return Actions(shape=shape, dtype="float32", kind="continuous", bounded=bounded, space=text)
    raise EnvFault(
        f"The action space {text} is not supported. Wrap the env so that it takes Gymnasium's Discrete, "
        "MultiDiscrete, MultiBinary or Box, alone or in a Dict or Tuple."
    )


def _bounded(space: spaces.Box) -> np.ndarray:
    """Many envs write a type's largest number for "no bound"."""
    return (np.abs(space.low.astype(float)) < 1e30) & (np.abs(space.high.astype(float)) < 1e30)
