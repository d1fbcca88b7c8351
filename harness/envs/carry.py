"""The state that outlives an episode, in an env and in each of its wrappers."""

from functools import reduce
from typing import Any

import numpy as np

from harness import trees
from harness.envs.layers import layers_of, method_of  # noqa: F401
from harness.errors import EnvFault
from harness.trees import State

LAYERS, STATISTICS = "$layers", "$statistics"
_MOMENTS = ("mean", "var", "count")
# Gymnasium's own wrappers have no get_state. These are the attributes that their reset leaves as they are.
KEPT = {
    "NormalizeObservation": [f"obs_rms.{name}" for name in _MOMENTS],
    "NormalizeReward": ["discounted_reward", *(f"return_rms.{name}" for name in _MOMENTS)],
    "MaxAndSkipObservation": ["_obs_buffer"],
}
# For vector envs, all that changes.
KEPT_OF_VECTORS = {
    "NormalizeObservation": KEPT["NormalizeObservation"],
    "NormalizeReward": ["accumulated_reward", *KEPT["NormalizeReward"][1:]],
    "CartPoleVectorEnv": ["state", "steps", "prev_done"],
}


class Carrier:
    """The state of a single layer is kept as that layer gives it, as it was in format 1."""

    def __init__(self, env: Any, kept: dict[str, list[str]] = KEPT) -> None:
        layers = layers_of(env)
        self._own = [each for each in layers if hasattr(each, "get_state") and hasattr(each, "set_state")]
        self._kept = {
            f"{depth}.{path}": (layer, path.split("."))
            for depth, layer in enumerate(layers)
            for kind in type(layer).__mro__
            if kind.__module__.startswith("gymnasium.")
            for path in kept.get(kind.__name__, ())
        }
        self.has_state = bool(self._own or self._kept)

    def get(self) -> Any:
        if not self.has_state:
            return None
        try:
            own = trees.copy([layer.get_state() for layer in self._own])
        except TypeError as error:
            raise EnvFault(
                f"The env's get_state() failed: {error}. Return numbers, text, arrays, lists and dicts, "
                "or set env.carry_state=false."
            ) from error
        if len(own) < 2 and not self._kept:
            return own[0] if own else None
        kept = {name: reduce(getattr, path, layer) for name, (layer, path) in self._kept.items()}
        return {LAYERS: own, STATISTICS: trees.copy(kept)}

    def moments(self) -> State:
        """Only what the normalizers have learned, which fits any number of envs."""
        own = self._kept.items()
        return {name: np.array(reduce(getattr, path, of)) for name, (of, path) in own if path[-1] in _MOMENTS}

    def set(self, carry: Any) -> None:
        carry = trees.copy(carry) if _is_layered(carry) else {LAYERS: [trees.copy(carry)], STATISTICS: {}}
        # Innermost first, so that a wrapper which also sets its env's state has the last word.
        for layer, state in reversed(list(zip(self._own, carry[LAYERS], strict=False))):
            if state is not None:
                layer.set_state(state)
        for name, (layer, (*path, last)) in self._kept.items():
            if (value := carry[STATISTICS].get(name)) is not None:
                setattr(reduce(getattr, path, layer), last, float(value) if last == "count" else value)


def statistics(carry: Any) -> State:
    """What Gymnasium's normalizers have learned, without which a policy sees other inputs."""
    return carry[STATISTICS] if _is_layered(carry) else {}


def with_statistics(carry: Any, learned: State) -> Any:
    return carry | {STATISTICS: carry[STATISTICS] | learned} if _is_layered(carry) else carry


def without_statistics(carry: Any) -> Any:
    """Returns the env's own lasting state, or None if it has none."""
    if not _is_layered(carry):
        return carry
    own = {name: part for name, part in carry.items() if name != STATISTICS}
    return own if any(own.values()) else None


def of_saved_pool(saved: State) -> Any:
    """Returns what `EnvPool.lasting_state` gave when the pool was saved."""
    if "episodes" in saved:
        return saved["episodes"][0]["carry"]
    return {LAYERS: [], STATISTICS: saved["moments"]}


def _is_layered(carry: Any) -> bool:
    return isinstance(carry, dict) and LAYERS in carry
