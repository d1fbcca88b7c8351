"""Finds the state that tracked values reach and that their tree does not hold.

Each attribute, class attribute, closure variable and global that is found is a `Slot`, with its own tree.
"""

import functools
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from harness.errors import Refused
from harness.job.state import kinds, modules, places
from harness.job.state.capture import SKIPPED, Capture
from harness.job.state.kinds import KIND
from harness.job.state.stateful import Stateful
from harness.job.trail import digest
from harness.util import trees
from harness.util.trees import State


@dataclass
class Slot:
    """One named value that a search has found, and the place that holds it."""

    owner_path: str
    name: str
    place: places.Attributes
    is_shared: bool  # whether the way to it leads through a class, a closure or a global
    is_answered_for: bool  # whether the way to it leads through an object with its own `state_dict`
    tree: Any = None
    # The objects that its tree stands for and does not hold. Another in their place is a change.
    referents: list[Any] = field(default_factory=list)

    @property
    def path(self) -> str:
        return places.path_of(self.owner_path, self.name)

    @functools.cached_property
    def size_bytes(self) -> int:
        """Returns about what it takes in a file."""
        skeleton, arrays = trees.split(self.tree)
        return len(str(skeleton)) + sum(array.nbytes for array in arrays)

    @functools.cached_property
    def digest(self) -> int:
        return digest(self.tree)

    def stored(self) -> State:
        return {"owner": self.owner_path, "name": self.name, "shared": self.is_shared, "value": self.tree}


class Search(Capture):
    """A capture that goes on into all that the values reach. `slots` has what it found, by path."""

    def __init__(self, *groups: dict[str, Any]) -> None:
        self.slots: dict[str, Slot] = {}
        self.places: dict[str, places.Attributes] = {}
        self.digests: dict[str, int] = {}  # of the values that can be compared and not saved
        self._reached: dict[int, Any] = {}
        self._owners: deque[tuple[Any, str, Slot | None]] = deque()
        self._waiting: deque[tuple[Slot, Any]] = deque()
        self._known_paths: set[str] = set()
        self._slot: Slot | None = None
        super().__init__(*groups)
        self._viewed = {id(_base_of(value)) for _, value in self.seen.values()}
        self._go_on()

    def _go_on(self) -> None:
        """Goes through all that was reached. A module found here is saved, and is no part of the weights."""
        networks = dict(self.networks)
        made = set(self.made)
        with self._inside("", is_in_attribute=True):
            while self._owners or self._waiting:
                if self._owners:
                    self._open(*self._owners.popleft())
                else:
                    self._fill(*self._waiting.popleft())
        self._slot = None
        self.networks = networks
        self.made = made

    def _reach(self, value: Any, path: str) -> None:
        if value is None:
            return
        if self._slot:
            self._slot.referents.append(value)
        if id(value) not in self._reached:
            self._reached[id(value)] = value
            self._owners.append((value, path, self._slot))

    def _open(self, owner: Any, path: str, parent: Slot | None) -> None:
        self._slot = None
        if parent:  # What is found here inherits the parent's marks, and adds nothing to its referents.
            self._slot = Slot("", "", parent.place, parent.is_shared, parent.is_answered_for)
        if isinstance(owner, type):
            self._open_class(owner)
        elif isinstance(owner, FunctionType):
            self._open_function(owner, path)
        elif isinstance(owner, ModuleType):
            if kinds.is_users(owner) and parent and not isinstance(parent.place, places.Globals):
                self._add_globals(vars(owner), vars(owner))
        elif isinstance(owner, property):
            for function in (owner.fget, owner.fset):
                self._reach(function, path)
        elif kinds.is_code(owner) or isinstance(owner, functools.partial):
            for name in ("func", "__func__", "__wrapped__"):
                self._reach(getattr(owner, name, None), path)
        else:
            self._open_object(owner, path)

    def _open_object(self, owner: Any, path: str) -> None:
        self._reach(type(owner), path)
        if isinstance(owner, Stateful):
            for name, part in owner.parts_with_attributes().items():
                self._claim(part, f"{path}.{name}")
        elif kinds.own_access(owner) and type(owner).__module__.startswith("harness."):
            return
        if modules.is_module(owner):
            for name, part in [*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)]:
                if name not in owner._non_persistent_buffers_set:
                    self.seen.setdefault(id(part), (f"{path}.{name}", part))
            for name, part in owner.named_children():
                self._claim(part, f"{path}.{name}")
        self._add(path, places.of(owner))

    def _claim(self, part: Any, path: str) -> None:
        """Goes through an object whose tensors are saved already."""
        self.seen.setdefault(id(part), (path, part))
        self._reach(part, path)

    def _open_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._reach(base, "")
        if not kinds.is_users(kind):
            return
        path = kinds.name_of(kind)
        while path in self.places:  # A function that makes a class gives each the same name.
            path += "'"
        for name, value in vars(kind).items():
            if kinds.is_code(value) or isinstance(value, property):
                self._reach(value, f"{path}.{name}")
        if not issubclass(kind, kinds.DECLARATIVE):
            self._add(path, places.ClassAttributes(kind))

    def _open_function(self, function: FunctionType, path: str) -> None:
        place = places.FunctionVariables(function)
        if not kinds.is_users(function):  # A library's function may wrap one of the user's.
            for name, value in place.items().items():
                if isinstance(value, FunctionType):
                    self._reach(value, f"{path}.{name}")
            return
        if kinds.find(kinds.name_of(function)) is function:
            path = kinds.name_of(function)
        self._add(path, place)
        used, every = places.names_in(function.__code__)
        self._add_globals(function.__globals__, used)
        waiting = [function.__globals__.get(name) for name in sorted(used)]
        opened: list[ModuleType] = []
        for value in waiting:
            if isinstance(value, ModuleType) and kinds.is_users(value) and value not in opened:
                opened.append(value)
                self._add_globals(vars(value), every)
                waiting.extend(vars(value).get(name) for name in sorted(every))

    def _add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self._add(f"{namespace['__name__']}:", places.Globals(namespace), set(names))

    def _add(self, path: str, place: places.Attributes, names: set[str] | None = None) -> None:
        parent = self._slot
        is_shared = place.is_shared or bool(parent and parent.is_shared)
        is_inherited = bool(parent and parent.is_answered_for) and not place.is_shared
        self.places.setdefault(path, place)
        values = place.items()
        chosen = list(values) if names is None else sorted(names & values.keys())
        for name in chosen:
            slot = Slot(path, name, place, is_shared, place.has_own_state or is_inherited)
            if slot.path not in self._known_paths:
                self._known_paths.add(slot.path)
                self._waiting.append((slot, values[name]))

    def _fill(self, slot: Slot, value: Any) -> None:
        if slot.is_answered_for and value is not None and id(value) in self._viewed:
            return  # Its owner's `state_dict` gives the part that is in use.
        if id(value) in self.seen and self.seen[id(value)][0] == slot.path:
            return
        self._slot = slot
        slot.referents.append(slot.place.owner)
        seen_before = len(self.seen)
        try:
            slot.tree = self._visit(value, slot.path, 0)
        except Refused as refusal:
            self._forget_after(seen_before)
            reason = str(refusal).partition(". ")[0].rstrip(".")
            slot.tree = SKIPPED if slot.is_answered_for else {KIND: "unsaved", "reason": reason}
        self.slots[slot.path] = slot

    def _forget_after(self, count: int) -> None:
        while len(self.seen) > count:
            self.seen.popitem()

    def _same(self, value: Any) -> State:
        if self._slot:
            self._slot.referents.append(value)
        return super()._same(value)

    def _instance(self, value: Any, path: str, depth: int) -> State:
        """Gives an object that is a slot's whole value a slot for each of its attributes."""
        if not (self._slot and path == self._slot.path):
            return super()._instance(value, path, depth)
        self._reach(value, path)
        return {KIND: "instance", "type": kinds.name_of(type(value))}

    def _own_tensor(self, tensor: Any, path: str) -> State:
        try:
            return super()._own_tensor(tensor, path)
        except Refused:
            if not self._slot:
                raise
            return self._unknown(tensor, path, 0)

    def _unknown(self, value: Any, path: str, depth: int) -> State:
        """Stores the digest of what cannot be saved, which is harmless as long as it does not change."""
        if not self._slot:
            return super()._unknown(value, path, depth)
        if self._slot.is_answered_for:
            return SKIPPED
        seen_before = len(self.seen)
        with suppress(Exception):  # It may be any library's object, and most refuse to be copied.
            self.digests[path] = digest(self._visit(_contents_of(value), f"{path}.$copy", depth + 1))
            self._forget_after(seen_before)
            return {KIND: "compared", "digest": self.digests[path], "what": type(value).__name__}
        return super()._unknown(value, path, depth)


def _base_of(value: Any) -> Any:
    """Returns the array or the tensor that this one is a view of, or None."""
    if isinstance(value, np.ndarray):
        return value.base
    if modules.is_tensor(value) and not modules.is_lazy(value):
        return value._base
    return None


def _contents_of(value: Any) -> Any:
    """Returns what a copy of the value would be made from."""
    if modules.is_tensor(value):
        if value.is_sparse:
            return [value._indices(), value._values()]
        return value.numpy(force=True).tobytes()
    if type(value) is object:
        return None
    return list(value.__reduce_ex__(2)[1:3])
