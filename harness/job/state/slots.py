"""Chooses which of the slots that a search found are stored, and puts stored ones back."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from harness.job.state import kinds, places
from harness.job.state.kinds import KIND
from harness.job.state.restorer import NotRestored, Restorer
from harness.job.state.search import Search, Slot
from harness.util import trees
from harness.util.trees import State

ABSENT = {KIND: "absent"}
NO_VALUE = ("absent", "skipped", "unsaved")


class Baseline:
    """Each slot as it was before training, so that a change can be told."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[int, list[Any]] | None] = {}
        self._names: dict[str, tuple[str, str]] = {}

    def add(self, slots: Iterable[Slot]) -> None:
        """Notes the slots that are new. One that differs from its first note counts as changed for good."""
        for slot in slots:
            if slot.path not in self._first:
                self._first[slot.path] = slot.digest, slot.referents
                self._names[slot.path] = slot.owner_path, slot.name
            elif self.has_changed(slot):
                self._first[slot.path] = None

    def count_as_changed(self, stored: State) -> None:
        for path, entry in stored.items():
            self._first[path] = None
            self._names[path] = entry["owner"], entry["name"]

    def has(self, path: str) -> bool:
        return path in self._first

    def has_changed(self, slot: Slot) -> bool:
        first = self._first.get(slot.path)
        if first is None or is_unsaved(slot.stored()):
            return True
        digest, referents = first
        return list(map(id, slot.referents)) != list(map(id, referents)) or slot.digest != digest

    def must_store(self, slot: Slot) -> bool:
        """Says whether it has changed, or has arrays that another process might fill otherwise."""
        if slot.place.is_saved_whole and not slot.is_shared and trees.split(slot.tree)[1]:
            return True
        return self.has_changed(slot)

    def deleted(self, search: Search) -> State:
        """Returns a stored entry for each slot that training has deleted."""
        found = {}
        for path, (owner, name) in self._names.items():
            place = search.places.get(owner)
            if path not in search.slots and place and name not in place.items():
                found[path] = {"owner": owner, "name": name, "shared": place.is_shared, "value": ABSENT}
        return found


def is_unsaved(entry: State) -> bool:
    return isinstance(entry["value"], dict) and entry["value"].get(KIND) == "unsaved"


def restore(live: Search, stored: State) -> dict[str, str]:
    """Puts stored slots into the objects of a search. Returns why, for each path that stays as it was."""
    restorer = Restorer(live.by_path(), live.digests)
    lost = {}
    for path, entry in stored.items():
        place = _place(live, restorer, entry["owner"])
        if not place:
            continue
        try:
            _put(restorer, place, entry["name"], entry["value"], path)
        except NotRestored as refusal:
            lost[path] = str(refusal)
        if restorer.lost:
            lost[path] = restorer.lost[0]
            restorer.lost.clear()
    return lost


def _put(restorer: Restorer, place: places.Attributes, name: str, tree: Any, path: str) -> None:
    before = place.items()
    kind = tree.get(KIND) if isinstance(tree, dict) else None
    if kind == "absent" and name in before:
        place.delete(name)
    if kind == "unsaved":
        restorer.lost.append(f"{tree['reason']}.")
    if kind in NO_VALUE:
        return
    value = restorer.restore(before.get(name), tree, path)
    if name not in before and restorer.lost:
        return
    if name not in before or value is not before[name] or name.startswith("$"):
        place.set(name, value)


def _place(live: Search, restorer: Restorer, path: str) -> places.Attributes | None:
    """Returns the place of this path. An earlier slot may have put a new object there."""
    place = live.places.get(path)
    owner = restorer.by_path.get(path)
    if place and (owner is None or owner is place.owner):
        return place
    if owner is not None:
        return places.of(owner)
    code = kinds.find(path) if ":" in path else None
    is_ours = isinstance(code, ModuleType) or kinds.is_code(code)
    return places.of(code) if is_ours and kinds.is_users(code) else None
