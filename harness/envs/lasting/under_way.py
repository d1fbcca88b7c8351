"""Saves and loads all that the rest of an episode depends on, for an env that can do so with its own state.

Such an env has `save_episode()` and `load_episode(state)`. A wrapper may have the pair too. Of any other
wrapper, the attributes that have changed since the reset are saved.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.config.schema import EnvConfig
from harness.envs.checks.checked import CheckedEnv
from harness.envs.lasting.attributes import Attributes
from harness.envs.lasting.found import Record
from harness.envs.transport import wire
from harness.envs.wrapping.layers import layers_of
from harness.util import streams, trees

MANY_STEPS = 2**40  # A large attribute is looked at only once in so many steps, and here it always must be.
NO_SEED = -1


class CannotSave(Exception):
    """The episode has state that cannot be saved. The message says which."""


class EpisodeUnderWay:
    """Follows one env's episodes. Call its methods within that env's own random streams."""

    def __init__(self, env: CheckedEnv, config: EnvConfig) -> None:
        self._env = env
        self._ignored = config.ignore_state
        self._layers = layers_of(env.env)
        self._own = list(filter(_has_pair, self._layers))
        self._searched = [place for place, layer in enumerate(self._layers) if not _has_pair(layer)]
        self._looks = 0

    def note_reset(self) -> None:
        self._attributes = Attributes(self._layers, self._searched, self._ignored, of_gymnasium=True)

    def save(self) -> bytes:
        own = [layer.save_episode() for layer in self._own]
        for layer, state in zip(self._own, own, strict=True):
            if state is None:
                raise CannotSave(f"this {type(layer).__name__} cannot save its state")
        self._looks += 1
        changes = self._attributes.changes(self._looks * MANY_STEPS, NO_SEED)
        if changes.uncarried:
            name = self._attributes.name(changes.uncarried[0])
            raise CannotSave(f"{name} is too large to save, or holds more than plain data")
        state = {
            "own": own,
            "attributes": Record(changes=changes).packed(),
            "generators": [each.bit_generator.state for each in self._generators()],
            "streams": {name: each for name, each in streams.save().items() if name != "cuda"},
            "mask": self._env.masks.now if self._env.masks else None,
        }
        return wire.encode(state)

    def load(self, content: bytes) -> None:
        """Takes an env that has just been reset, with the episode's seed, to the saved state."""
        state = trees.copy(wire.decode_bytes(content))  # The copy's arrays can be written to.
        self._attributes.restore(Record.unpacked(state["attributes"]).changes)
        for layer, own in reversed(list(zip(self._own, state["own"], strict=True))):
            layer.load_episode(own)
        for generator, saved in zip(self._generators(), state["generators"], strict=True):
            generator.bit_generator.state = saved
        has_torch = "torch" in sys.modules
        streams.load({name: each for name, each in state["streams"].items() if name != "torch" or has_torch})
        if self._env.masks:
            self._env.masks.now = state["mask"]

    def _generators(self) -> list[np.random.Generator]:
        env = self._env.env
        owners = [env, *_with_inner(env.action_space), *_with_inner(env.observation_space)]
        return [each.np_random for each in owners if isinstance(each.np_random, np.random.Generator)]


def can_save(env: CheckedEnv, config: EnvConfig) -> bool:
    """Says whether this is a training env whose episodes are to be saved."""
    is_wanted = config.save_state_every_steps > 0 and not env.evaluates
    return is_wanted and _has_pair(layers_of(env.env)[-1])


def _has_pair(layer: Any) -> bool:
    return hasattr(layer, "save_episode") and hasattr(layer, "load_episode")


def _with_inner(space: spaces.Space[Any]) -> Iterator[spaces.Space[Any]]:
    yield space
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for inner in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _with_inner(inner)
