"""Reads a checkpoint that has only some named attributes of each part, in a list."""

from collections.abc import Iterator, Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from harness.sb3.parts import wrappers_of


def load(model: Any, callbacks: list[Any], saved_parts: list[Any]) -> None:
    # The model comes twice, since its action noise has the last place.
    parts = [model, *wrappers_of(model.get_env()), *_callbacks(callbacks), model]
    for part, saved in zip(parts, saved_parts, strict=True):
        _put(part, saved)


def _callbacks(given: Sequence[Any]) -> Iterator[Any]:
    for each in given:
        if isinstance(each, CallbackList):
            yield each
            yield from _callbacks(each.callbacks)
        elif isinstance(each, BaseCallback):
            yield each
            inner = [getattr(each, name, None) for name in ("callback", "callback_on_new_best")]
            yield from _callbacks(inner)


def _put(part: Any, saved: Any) -> None:
    own = vars(part) if hasattr(part, "__dict__") else part
    items = saved.items() if isinstance(saved, dict) else enumerate(saved)
    for key, value in items:
        if isinstance(value, dict) and "attributes of" in value:
            _put(own[key], value["attributes of"])
        elif isinstance(value, dict | list) and own[key] is not None:
            _put(own[key], value)
        else:
            own[key] = value
