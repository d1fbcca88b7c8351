"""Holds the named objects of one job, and saves and restores all that they reach."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from harness.errors import Refused
from harness.job.state import kinds, modules, slots
from harness.job.state.capture import Capture
from harness.job.state.restorer import Restorer
from harness.job.state.search import Search
from harness.util.trees import State

NUMBERS = (bool, int, float)


class Tracked:
    """The values that a job tracks.

    A checkpoint has the tree of `search()`, and what `found` makes of its slots. That has two parts.
    `changed` is always restored. `numbers` are those that training left as they were, which a script may have
    worked out at its first start only.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.lost: list[str] = []  # a sentence for each value that a restore could not bring back
        # Each call is restored by itself, so may refer only to earlier ones.
        self._calls: list[dict[str, Any]] = []
        self._made: set[str] = set()
        self._baseline = slots.Baseline()

    def add(self, values: dict[str, Any], saved: State, found: State | None = None) -> None:
        """Checks them all, and then restores those that `saved` has, with their attributes from `found`."""
        for name, value in values.items():
            if name in self.values:
                raise Refused(f"{name} is already tracked. Track each name once, and change it in place.")
            if not _can_change(value):
                raise Refused(
                    f"{name} cannot be tracked: a {type(value).__name__} cannot be restored in place. "
                    f"Keep it in a dict, as in `state = {{{name!r}: ...}}`, and track that."
                )
        self._survey(Search(*self._calls, values))
        self.values |= values
        self._calls.append(values)
        self.restore_some(values, saved, found or {})

    def restore_some(self, names: Iterable[str], saved: State, found: State) -> None:
        """Restores these values and their attributes. Globals and the like wait for `begin`."""
        self.restore({name: saved[name] for name in names if name in saved})
        prefixes = tuple(f"{name}." for name in names)
        own = {
            path: entry
            for path, entry in _joined(found).items()
            if path.startswith(prefixes) and not entry["shared"]
        }
        if own:
            slots.restore(self._search(), own)

    def replace(self, values: dict[str, Any]) -> None:
        """Tracks these objects in place of those that have their names. Nothing is restored."""
        for call in self._calls:
            call.update({name: value for name, value in values.items() if name in call})
        self._calls.append({name: value for name, value in values.items() if name not in self.values})
        self.values |= values
        self._survey(self._search())

    def begin(self, found: State) -> None:
        """Restores all slots, since the code between `add` and the loop may have set any of them again."""
        search = self._search()
        self._baseline.add(search.slots.values())
        self._baseline.count_as_changed(found.get("changed", {}))
        self.lost.extend(slots.restore(search, _joined(found)).values())

    def capture(self) -> Capture:
        """Returns the tree alone, which is cheaper than a search."""
        return self._checked(Capture(*self._calls))

    def search(self) -> Search:
        return self._checked(self._search())

    def found(self, search: Search) -> State:
        """Returns what a checkpoint stores of a search's slots."""
        changed = {}
        numbers = {}
        for path, slot in search.slots.items():
            if self._baseline.must_store(slot):
                changed[path] = slot.stored()
            elif slot.place.is_saved_whole and type(slot.tree) in NUMBERS:
                numbers[path] = slot.stored()
        return {"changed": changed | self._baseline.deleted(search), "numbers": numbers}

    def restore(self, saved: State) -> None:
        if not saved:
            return
        earlier = {name: value for name, value in self.values.items() if name not in saved}
        restorer = Restorer(Capture(earlier).by_path() | self.values)
        for name, tree in saved.items():
            restorer.restore_named(name, tree)
        self.lost.extend(restorer.lost)

    def restore_found(self, found: State) -> None:
        slots.restore(self._search(), _joined(found))

    def _survey(self, search: Search) -> None:
        """Notes what there is before training. A tensor that is there may become a parameter later."""
        tensors = {path for path, value in search.seen.values() if modules.is_tensor(value)}
        self._made = search.made | tensors
        self._baseline.add(search.slots.values())

    def _search(self) -> Search:
        return Search(*self._calls)

    def _checked(self, captured: Any) -> Any:
        late = sorted(captured.made - self._made)
        if late:
            raise Refused(
                f"{late[0]} cannot be saved: it was made during training, so a restarted process would have "
                "nothing to restore it into. Make it at the start, or keep its contents as a plain dict."
            )
        return captured


def _joined(found: State) -> State:
    return found.get("changed", {}) | found.get("numbers", {})


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_change, value))
    return not isinstance(value, (*kinds.PLAIN, np.generic, frozenset))
