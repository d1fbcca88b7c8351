"""A checkpoint's state under other settings, for a fork. Pure.

Code copies settings into what it tracks, as an optimizer holds its learning rate, and a restore would put the
old values back. So two untrained states, one for each config, show what the new settings change.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.errors import Refused
from harness.storage.checkpoints import without_plain_state
from harness.util.trees import State

REMEDY = "Leave that change out, or start a new run."
PLAIN = (type(None), bool, int, float, str, np.generic)


@dataclass
class Rebasing:
    """A three-way merge of a trained state with the change between two untrained ones."""

    before: State  # untrained, under the parent's settings
    after: State  # untrained, under the fork's
    # Numbers that training had moved, and that a setting now sets.
    begun_anew: list[str] = field(default_factory=list)

    def apply(self, trained: State) -> State:
        """Returns the trained state under the new settings. Raises Refused if it cannot take them."""
        before = without_plain_state(self.before["weights"])
        after = without_plain_state(self.after["weights"])
        for name in before | after:
            old_shape = before[name].shape if name in before else "absent"
            new_shape = after[name].shape if name in after else "absent"
            if old_shape != new_shape:
                raise Refused(
                    f"A fork keeps its networks, and {name} was {old_shape} and would be {new_shape}. "
                    f"{REMEDY}"
                )
            if not (_same(before[name], after[name]) or _same(before[name], trained["weights"].get(name))):
                raise Refused(
                    f"The change sets the first value of {name}, which training has since replaced. {REMEDY}"
                )
        return trained | {
            "weights": self._merged(trained["weights"], before, after, ""),
            "tracked": self._merged(trained["tracked"], self.before["tracked"], self.after["tracked"], ""),
            "found": {
                part: self._merged_slots(slots, trained["tracked"])
                for part, slots in trained["found"].items()
            },
        }

    def _merged_slots(self, trained: State, tracked: State) -> State:
        """Merges found attributes. An untrained state has them all, and a checkpoint only those it needs."""
        before = self.before["found"]["changed"]
        after = self.after["found"]["changed"]
        prefixes = tuple(f"{name}." for name in tracked if name in self.after["tracked"])
        merged = {}
        for path, entry in trained.items():
            if ":" not in path and not path.startswith(prefixes):
                continue  # Its callback is gone.
            if path in before and path in after:
                value = self._merged(entry["value"], before[path]["value"], after[path]["value"], path)
                merged[path] = entry | {"value": value}
            elif path not in before:
                merged[path] = entry
        return merged

    def _merged(self, trained: Any, before: Any, after: Any, path: str) -> Any:
        if _same(before, after):
            return trained
        if _same(trained, before):
            return after
        kinds = {type(trained), type(before), type(after)}
        if kinds == {dict}:
            return self._merged_dict(trained, before, after, path)
        if kinds in ({list}, {tuple}) and len(trained) == len(before) == len(after):
            items = enumerate(zip(trained, before, after, strict=True))
            return type(trained)(self._merged(*each, f"{path}.{place}") for place, each in items)
        if isinstance(after, PLAIN) or isinstance(trained, PLAIN):
            if after is not None:
                self.begun_anew.append(path.lstrip("."))
            return after
        if kinds == {np.ndarray} and before.shape == after.shape:
            return trained
        raise Refused(f"The change gives {path.lstrip('.')} another form than it was trained in. {REMEDY}")

    def _merged_dict(self, trained: State, before: State, after: State, path: str) -> State:
        merged = {key: value for key, value in trained.items() if key in after or key not in before}
        for key in after:
            if key not in before:
                merged[key] = after[key]
            elif key in trained:
                is_wrapping = "$kind" in after and key in ("state", "items", "array")
                inner_path = path if is_wrapping else f"{path}.{key}"
                merged[key] = self._merged(trained[key], before[key], after[key], inner_path)
        return merged


def reseeded(state: State, seed: int) -> State:
    """Returns the state for another seed.

    NumPy's default generators take another course, and the global streams begin at the new seed.
    """
    changed = {key: _reseeded(state[key], seed) for key in ("tracked", "found", "sampler") if key in state}
    return state | changed | {"streams": None}


def _reseeded(node: Any, seed: int) -> Any:
    if isinstance(node, dict):
        kind = node.get("bit_generator")
        if isinstance(kind, str) and kind == "PCG64":
            return np.random.PCG64([seed, node["state"]["inc"], node["state"]["state"]]).state
        return {key: _reseeded(value, seed) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_reseeded(item, seed) for item in node)
    return node


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, np.ndarray | np.generic | float):
        return np.array_equal(first, second, equal_nan=True)
    return bool(first == second)
