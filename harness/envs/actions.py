"""From an agent's action to one in the env's own space."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.spec import Actions
from harness.errors import EnvFault


class ActionWriter:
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
        "MultiDiscrete, MultiBinary or Box."
    )


def _bounded(space: spaces.Box) -> np.ndarray:
    """Many envs write a type's largest number for "no bound"."""
    return (np.abs(space.low.astype(float)) < 1e30) & (np.abs(space.high.astype(float)) < 1e30)
