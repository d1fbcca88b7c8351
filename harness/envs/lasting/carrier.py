"""Gets and sets the state that outlives an episode, in an env and in each of its wrappers."""

from functools import reduce
from typing import Any

import numpy as np

from harness.envs.lasting.carry import LAYERS, STATISTICS, is_layered
from harness.envs.wrapping.layers import copies_in, layers_of
from harness.errors import EnvFault
from harness.util import trees
from harness.util.trees import State

_MOMENTS = ("mean", "var", "count")  # of a running mean and standard deviation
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
    """Gets and sets one env's carry.

    The state of a single layer is kept as that layer gives it, as it was in format 1.
    """

    def __init__(self, env: Any, kept: dict[str, list[str]] = KEPT) -> None:
        layers = layers_of(env)
        self._own = [each for each in layers if hasattr(each, "get_state") and hasattr(each, "set_state")]
        self._kept = _attributes(layers, kept, 0)
        self.has_state = bool(self._own or self._kept)
        # Each env of a SyncVectorEnv has normalizers of its own. Evaluation takes those of the first.
        copies = copies_in(env)
        inner = _attributes(layers_of(copies[0]), KEPT, len(layers)) if copies else {}
        self._learned = {
            name: (layer, path)
            for name, (layer, path) in (self._kept | inner).items()
            if path[-1] in _MOMENTS
        }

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
        """Returns only what the normalizers have learned, which fits any number of envs."""
        return {name: np.array(reduce(getattr, path, layer)) for name, (layer, path) in self._learned.items()}

    def set(self, carry: Any) -> None:
        if not (self.has_state or self._learned):
            return
        carry = trees.copy(carry)
        if not is_layered(carry):
            carry = {LAYERS: [carry], STATISTICS: {}}
        # Innermost first, so that a wrapper which also sets its env's state has the last word.
        for layer, state in reversed(list(zip(self._own, carry[LAYERS], strict=False))):
            if state is not None:
                layer.set_state(state)
        for name, (layer, (*path, last)) in (self._kept | self._learned).items():
            value = carry[STATISTICS].get(name)
            if value is not None:
                setattr(reduce(getattr, path, layer), last, float(value) if last == "count" else value)


def _attributes(layers: list[Any], kept: dict[str, list[str]], first_depth: int) -> dict[str, Any]:
    """Returns the layer and the path of each kept attribute, by the name under which it is stored."""
    return {
        f"{depth}.{path}": (layer, path.split("."))
        for depth, layer in enumerate(layers, first_depth)
        for kind in type(layer).__mro__
        if kind.__module__.startswith("gymnasium.")
        for path in kept.get(kind.__name__, ())
    }


def freeze_normalizers(env: Any) -> None:
    """Stops the statistics of observations from moving, since an evaluation plays the policy as it is."""
    for each in [env, *copies_in(env)]:
        for layer in layers_of(each):
            if "obs_rms" in vars(layer) and hasattr(layer, "update_running_mean"):
                layer.update_running_mean = False
