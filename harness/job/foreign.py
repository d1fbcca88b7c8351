"""Saves the attributes of another library's object one by one, so that one that fails costs only itself."""

from collections.abc import Callable, Mapping
from typing import Any

from harness.errors import Refused
from harness.job.state import Tracked
from harness.util.trees import State

SCALARS = (type(None), bool, int, float, str)


def capture(owner: str, attributes: Mapping[str, Any]) -> tuple[State, list[str]]:
    """Returns the state of each attribute that can be saved, and the path of each other."""
    state = {}
    lost = []
    for name, value in attributes.items():
        if type(value) in SCALARS:
            state[name] = value
            continue
        tracked = Tracked()
        try:
            tracked.add({"holder": {"value": value}}, {})
            state[name] = tracked.capture().tree
        except Refused:
            lost.append(f"{owner}.{name}")
    return state, lost


def restore(
    owner: str, attributes: Mapping[str, Any], state: State, put: Callable[[str, Any], None]
) -> list[str]:
    """Restores the attributes, in place where it can, and gives `put` each name and its value.

    Returns the path of each attribute that could not be restored.
    """
    lost = []
    for name, saved in state.items():
        holder = {"value": attributes.get(name)}
        try:
            if type(saved) in SCALARS:
                holder["value"] = saved
            else:
                Tracked().add({"holder": holder}, saved)
        except Refused:
            lost.append(f"{owner}.{name}")
        else:
            put(name, holder["value"])
    return lost


def loss_of(path: str) -> str:
    """Returns the reason why a run that loses this attribute is not exact."""
    return (
        f"A restart loses {path}, which cannot be saved. Give it state_dict() and load_state_dict(), or "
        "keep it as numbers, text, arrays and tensors."
    )
