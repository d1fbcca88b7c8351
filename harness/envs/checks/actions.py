"""Turns an agent's action into one in the env's own space."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from harness.envs.spec import Actions
from harness.errors import EnvFault

Path = tuple[Any, ...]


class ActionWriter:
    """Writes the actions of a space that is one array."""

    def __init__(self, space: spaces.Space[Any], *, scale: bool = True) -> None:
        """Takes the env's space.

        Without `scale`, numbers come in the env's own units, and are only clipped.
        """
        self._space = space
        self.spec = _describe(space)
        self._first = int(space.start) if isinstance(space, spaces.Discrete) else None  # the lowest choice
        if isinstance(space, spaces.Box):
            if not scale:
                self.spec = self.spec.model_copy(update={"dtype": np.result_type(space.dtype, "f4").name})
            bounded = _bounded(space) & scale
            low = np.where(bounded, space.low, -1.0)
            high = np.where(bounded, space.high, 1.0)
            self._middle = low / 2 + high / 2
            self._half_width = high / 2 - low / 2

    def write(self, action: np.ndarray) -> Any:
        """Returns one action as the env takes it."""
        if self._first is not None:
            return int(action) + self._first
        return self._arrays(action, ())

    def write_only(self, actions: np.ndarray) -> Any:
        """Returns what `write` would for the only row of a batch."""
        if self._first is not None:
            return actions.item() + self._first
        return self._arrays(actions, ())

    def write_each(self, actions: np.ndarray) -> list[Any]:
        """Returns what `write` would for each row."""
        batch = self.write_batch(actions)
        if self._first is not None:
            return batch.tolist()
        return list(map(np.array, batch))

    def write_batch(self, actions: np.ndarray) -> np.ndarray:
        """Returns the actions as a vector env takes them."""
        if self._first is not None:
            return actions + self._first
        return self._arrays(actions, actions.shape[:1])

    def interface(self) -> dict[str, Any]:
        """Returns the fields of an `ActionPart`, with which a policy writes actions without the env."""
        space = self._space
        size = math.prod(self.spec.shape)
        numbers: dict[str, Any] = {
            "offset": getattr(space, "start", 0),
            "scale": 1,
            "low": -np.inf,
            "high": np.inf,
        }
        if isinstance(space, spaces.Box):
            numbers = {
                "offset": self._middle,
                "scale": self._half_width,
                "low": space.low,
                "high": space.high,
            }
        lists = {
            name: np.resize(np.clip(np.asarray(each, float), -1e38, 1e38), size).tolist()
            for name, each in numbers.items()
        }
        return {"action_shape": space.shape, "action_dtype": np.dtype(space.dtype).name, **lists}

    def _arrays(self, actions: np.ndarray, rows: tuple[int, ...]) -> np.ndarray:
        space = self._space
        actions = actions.reshape(rows + (space.shape or ()))
        if isinstance(space, spaces.Box):
            scaled = self._middle + self._half_width * actions
            if np.dtype(space.dtype).kind != "f":
                scaled = np.rint(scaled)
            # This is `np.clip`, which takes longer on so few numbers.
            return np.asarray(np.minimum(np.maximum(scaled, space.low), space.high), space.dtype)
        return (actions + getattr(space, "start", 0)).astype(space.dtype)


class NestedWriter:
    """Writes the actions of a Tuple or a Dict.

    The agent's action has all of its choices first, and then all of its numbers.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        leaves = [(path, ActionWriter(leaf)) for path, leaf in _leaves(space, ())]
        self._leaves: dict[Path, tuple[ActionWriter, slice]] = {}
        size = 0
        for path, writer in sorted(leaves, key=lambda leaf: not leaf[1].spec.choices):
            start = size
            size += math.prod(writer.spec.shape)
            self._leaves[path] = writer, slice(start, size)
        if not size:
            raise EnvFault("The env's action space is empty.")
        self._paths = [path for path, _ in leaves]
        self.choice_paths = [path for path, writer in leaves if writer.spec.choices]
        choices = tuple(count for _, writer in leaves for count in writer.spec.choices)
        kind: Literal["multi_discrete", "mixed", "continuous"]
        if len(choices) == size:
            kind = "multi_discrete"
        elif choices:
            kind = "mixed"
        else:
            kind = "continuous"
        self.spec = Actions(
            shape=(size,),
            dtype="int64" if kind == "multi_discrete" else "float32",
            kind=kind,
            choices=choices,
            bounded=all(writer.spec.bounded for _, writer in leaves),
            space=f"{space!r:.120}",
        )

    def write(self, action: np.ndarray) -> Any:
        parts = (writer.write(part[0, ...]) for writer, part in self._split(action[None]))
        return _nested(self._space, parts)

    def write_only(self, actions: np.ndarray) -> Any:
        return self.write(actions[0])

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
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, inner in parts:
            yield from _leaves(inner, (*path, key))
    else:
        yield path, space


def _nested(space: spaces.Space[Any], parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(inner, parts) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(inner, parts) for inner in space)
    return next(parts)


def _describe(space: spaces.Space[Any]) -> Actions:
    text = f"{space!r:.120}"
    if isinstance(space, spaces.Discrete):
        return Actions(shape=(), dtype="int64", kind="discrete", choices=(int(space.n),), space=text)
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        counts = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel().tolist()
        return Actions(shape=(len(counts),), dtype="int64", kind="multi_discrete", choices=counts, space=text)
    if isinstance(space, spaces.Box):
        shape = (math.prod(space.shape),)
        bounded = bool(_bounded(space).all())
        return Actions(shape=shape, dtype="float32", kind="continuous", bounded=bounded, space=text)
    raise EnvFault(
        f"The action space {text} is not supported. Wrap the env so that it takes Gymnasium's Discrete, "
        "MultiDiscrete, MultiBinary or Box, alone or in a Dict or Tuple."
    )


def _bounded(space: spaces.Box) -> np.ndarray:
    """Says which entries have both bounds. Many envs write a type's largest number for "no bound"."""
    return (np.abs(space.low.astype(float)) < 1e30) & (np.abs(space.high.astype(float)) < 1e30)
