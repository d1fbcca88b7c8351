"""The plain state of an agent that a saved policy holds beside its weights.

A policy has all small state that training has changed. Large state is in it only if a trial shows that acting
reads it. What is left out is replaced by a guard when the policy is loaded, so it is never read by mistake.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from harness.job.state import kinds, places, slots
from harness.job.state.capture import SKIPPED
from harness.job.state.guard import Guard
from harness.job.state.kinds import KIND
from harness.job.state.search import Search, Slot
from harness.storage.checkpoints import PLAIN_STATE
from harness.util import trees
from harness.util.trees import State
from harness.util.units import KIB

SMALL_BYTES = 64 * KIB
# Whoever plays a policy sets the mode and carries a recurrent state. Nothing is trained.
NOT_OF_A_POLICY = ("training", places.FROZEN, "recurrent_state")
ROOT = "agent"


class AgentSearch(Search):
    """Has a slot for each attribute of the agent too. It passes over weights and optimizers."""

    def __init__(self, agent: Any, networks: Iterable[Any]) -> None:
        super().__init__()
        self._weighed = set(map(id, networks))
        self.seen[id(agent)] = ROOT, agent
        self._reached[id(agent)] = agent
        self._reach(type(agent), ROOT)
        for name, part in agent.parts_with_attributes().items():
            if isinstance(part, torch.nn.Module):
                self._claim(part, f"{ROOT}.{name}")
        self._add(ROOT, AgentAttributes(agent))
        self._go_on()

    def _visit(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            return SKIPPED
        return super()._visit(value, path, depth)

    def _contents(self, value: Any, path: str, depth: int) -> Any:
        if id(value) not in self._weighed:
            return super()._contents(value, path, depth)
        if isinstance(value, torch.nn.Module):
            self._reach(value, path)
        return {KIND: "network"}


class AgentAttributes(places.Attributes):
    has_own_state = False
    is_saved_whole = True


class ActingState:
    def __init__(self, agent: Any, networks: Callable[[], Iterable[Any]], act: Callable[[], object]) -> None:
        """`networks` gives what the policy's weights cover, and `act` chooses one action, as a trial."""
        self._agent = agent
        self._networks = networks
        self._act = act
        self._baseline = slots.Baseline()
        search = self._search()
        own = _slots_of_a_policy(search)
        self._baseline.add(own)
        self._as_made = {slot.path: trees.copy(slot.stored()) for slot in own if _is_small(slot)}
        self._buffers_as_made = {name: buffer.shape for name, buffer in _buffers(search).items()}
        self._empty_buffers = {
            f"{path}.{name}"
            for path, layer in _layers(search).items()
            for name, buffer in layer._buffers.items()
            if buffer is None
        }
        # The agent's own arrays that acting reads count as weights, by their names and with these shapes.
        self._shapes: dict[str, tuple[int, ...]] = {}
        arrays = [slot for slot in own if slot.owner_path == ROOT and _is_array(slot)]
        for slot in self._read(search, arrays, if_it_fails=[]):
            self._shapes[slot.name] = tuple(getattr(agent, slot.name).shape)

    def named_arrays(self) -> dict[str, Any]:
        """Returns the agent's own tensors and arrays that count as weights."""
        found = {name: vars(self._agent).get(name) for name in self._shapes}
        return {
            name: value
            for name, value in found.items()
            if isinstance(value, torch.Tensor | np.ndarray) and tuple(value.shape) == self._shapes[name]
        }

    def save(self) -> dict[str, np.ndarray]:
        """Returns the entries that a policy gets beside the weights."""
        search = self._search()
        named = {f"{ROOT}.{name}" for name in self.named_arrays()}
        due = [slot for slot in _slots_of_a_policy(search) if slot.path not in named]
        due = [slot for slot in due if self._baseline.must_store(slot)]
        large = [slot for slot in due if not _is_small(slot)]
        unread = {slot.path for slot in large} - {slot.path for slot in self._read(search, large, large)}
        stored = {slot.path: slot.stored() for slot in due if slot.path not in unread}
        stored |= self._baseline.deleted(search)
        buffers = _buffers(search).items()
        late = [name for name, buffer in buffers if self._buffers_as_made.get(name) != buffer.shape]
        if not (stored or unread or late):
            return {}
        skeleton, arrays = trees.split({"slots": stored, "unread": sorted(unread), "late_buffers": late})
        entries = {f"{PLAIN_STATE}.{place}": array for place, array in enumerate(arrays)}
        return entries | {PLAIN_STATE: np.frombuffer(json.dumps(skeleton).encode(), np.uint8)}

    def load(self, weights: dict[str, np.ndarray]) -> None:
        """Gives the agent the policy's plain state. What that does not mention is as the agent was made."""
        state = unpack(weights)
        self._reset(lambda slot: slot.path not in state["slots"])
        self._reset_buffers()
        lost = slots.restore(self._search(), state["slots"])
        unsaved = {path for path, entry in state["slots"].items() if slots.is_unsaved(entry)}
        reasons = {path: reason for path, reason in lost.items() if path not in unsaved}
        for path in state["unread"]:
            reasons[path] = f"{path} is large, and acting did not read it when the policy was saved."
        for slot in self._search().slots.values():
            if slot.path in reasons and not slot.name.startswith("$"):
                slot.place.set(slot.name, Guard(reasons[slot.path], slot.place.items()[slot.name]))

    def forget_what_acting_does_not_read(self) -> None:
        """Leaves counters, schedules and the like as the agent was made, for a new run."""
        self._lift_guards()
        search = self._search()
        own = _slots_of_a_policy(search)
        read = {slot.path for slot in self._read(search, own, if_it_fails=own)}
        self._reset(lambda slot: slot.path not in read)

    @contextmanager
    def undoing(self, weights: dict[str, np.ndarray] | None = None) -> Iterator[None]:
        """Undoes what happens inside it to small state, and all that loading these weights does."""
        search = self._search()
        written = unpack(weights or {})["slots"]
        kept = [slot for slot in search.slots.values() if _is_small(slot) or slot.path in written]
        copies = {slot.path: trees.copy(slot.stored()) for slot in kept}
        digests = {slot.path: slot.digest for slot in kept}
        bindings = [(place, place.items()) for place in search.places.values()]
        tables = [(layer, dict(layer._buffers)) for layer in _layers(search).values()]
        values = [(each, each.clone()) for each in _buffers(search).values() if each.nbytes <= SMALL_BYTES]
        try:
            yield
        finally:
            for place, before in bindings:
                _bind(place, before)
            for layer, table in tables:
                layer._buffers.clear()
                layer._buffers.update(table)
            for buffer, value in values:
                if not torch.equal(buffer, value):
                    buffer.detach().copy_(value)
            after = self._search()
            changed = [
                path for path in copies if path in after.slots and after.slots[path].digest != digests[path]
            ]
            slots.restore(after, {path: copies[path] for path in changed})

    def _search(self) -> AgentSearch:
        return AgentSearch(self._agent, self._networks())

    def _lift_guards(self) -> None:
        for slot in self._search().slots.values():
            value = slot.place.items()[slot.name] if slot.tree is SKIPPED else None
            if isinstance(value, Guard):
                slot.place.set(slot.name, value.original)

    def _reset(self, is_chosen: Callable[[Slot], bool]) -> None:
        """Puts the chosen slots back as they were made, where they were small then."""
        self._lift_guards()
        search = self._search()
        stored = {}
        for slot in filter(is_chosen, _slots_of_a_policy(search)):
            if slot.path in self._as_made and self._baseline.has_changed(slot):
                stored[slot.path] = trees.copy(self._as_made[slot.path])
            elif not self._baseline.has(slot.path) and not slot.is_shared:
                stored[slot.path] = slot.stored() | {"value": slots.ABSENT}
        slots.restore(search, stored)

    def _reset_buffers(self) -> None:
        """Takes away the buffers that training has added, and gives the others their first shapes."""
        search = self._search()
        for path, buffer in _buffers(search).items():
            owner, _, name = path.rpartition(".")
            table = search.places[owner].owner._buffers
            if path in self._empty_buffers:
                table[name] = None
            elif path not in self._buffers_as_made:
                del table[name]
            elif buffer.shape != self._buffers_as_made[path]:
                table[name] = buffer.new_zeros(self._buffers_as_made[path])

    def _read(self, search: Search, asked: list[Slot], if_it_fails: list[Slot]) -> list[Slot]:
        """Returns those of the slots that a trial of acting reads. A global or the like counts as read."""
        if not asked:
            return []
        owners = [place.owner for place in search.places.values() if not place.is_shared]
        has_failed = True
        with self._agent.evaluating(), _watching(owners) as reads, suppress(Exception):
            self._act()
            has_failed = False
        paths = {slot.path for slot in search.slots.values() if _was_read(slot, reads)}
        paths |= _paths_referred_to(search, paths)
        if has_failed:
            paths |= {slot.path for slot in if_it_fails}
        return [slot for slot in asked if slot.path in paths]


def unpack(weights: dict[str, np.ndarray]) -> State:
    """Returns the plain state among a policy's entries."""
    if PLAIN_STATE not in weights:
        return {"slots": {}, "unread": [], "late_buffers": []}
    count = sum(name.startswith(f"{PLAIN_STATE}.") for name in weights)
    arrays = [np.array(weights[f"{PLAIN_STATE}.{place}"]) for place in range(count)]
    return trees.join(json.loads(weights[PLAIN_STATE].tobytes()), arrays)


def _slots_of_a_policy(search: Search) -> list[Slot]:
    def is_kept(slot: Slot) -> bool:
        is_mode = slot.name == "training" and not isinstance(slot.place, places.ModuleAttributes)
        return slot.name not in NOT_OF_A_POLICY or is_mode

    return list(filter(is_kept, search.slots.values()))


def _is_small(slot: Slot) -> bool:
    return slot.size_bytes <= SMALL_BYTES


def _is_array(slot: Slot) -> bool:
    if isinstance(slot.tree, dict):
        return slot.tree.get(KIND) == "tensor"
    return isinstance(slot.tree, np.ndarray)


def _layers(search: Search) -> dict[str, torch.nn.Module]:
    return {
        path: place.owner for path, place in search.places.items() if isinstance(place.owner, torch.nn.Module)
    }


def _buffers(search: Search) -> dict[str, torch.Tensor]:
    """Returns the buffers that are in their modules' `state_dict`, by path."""
    found = {}
    for path, layer in _layers(search).items():
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set and not torch.nn.parameter.is_lazy(buffer):
                found[f"{path}.{name}"] = buffer
    return found


def _bind(place: places.Attributes, before: State) -> None:
    """Gives each name of a place the very object that it had."""
    present = place.items()
    for name in present.keys() - before.keys():
        place.delete(name)
    for name, value in before.items():
        is_listing = name in (places.FROZEN, places.HOOKS, places.EXTRA)
        if not is_listing and (name not in present or present[name] is not value):
            place.set(name, value)


def _was_read(slot: Slot, reads: set[tuple[int, str]]) -> bool:
    owner = slot.place.owner
    name = slot.name.removeprefix(places.BUFFER)
    if slot.place.is_shared or name.startswith("$") or (id(owner), name) in reads:
        return True
    return (id(owner), "__dict__") in reads and not isinstance(owner, torch.nn.Module)


def _paths_referred_to(search: Search, paths: set[str]) -> set[str]:
    """Returns the slots that hold what these refer to, as when two attributes name one table."""
    found = set(paths)
    waiting = list(paths)
    while waiting:
        for referent in search.slots[waiting.pop()].referents[1:]:
            home = search.seen.get(id(referent), ("",))[0]
            while home and home not in search.slots:
                home = home.rpartition(".")[0]
            if home and home not in found:
                found.add(home)
                waiting.append(home)
    return found


@contextmanager
def _watching(owners: list[Any]) -> Iterator[set[tuple[int, str]]]:
    """Collects the id of the owner and the name of each attribute that is read inside it."""
    reads: set[tuple[int, str]] = set()
    classes = {type(owner) for owner in owners if type(owner).__flags__ & kinds.HEAP_TYPE}
    getters = {kind: kind.__getattribute__ for kind in classes}
    own_getters = {kind: vars(kind).get("__getattribute__") for kind in classes}

    def watcher(getter: Any) -> Any:
        def get(owner: Any, name: str) -> Any:
            reads.add((id(owner), name))
            return getter(owner, name)

        return get

    for kind, getter in getters.items():
        setattr(kind, "__getattribute__", watcher(getter))  # noqa: B010
    try:
        yield reads
    finally:
        for kind, getter in own_getters.items():
            if getter:
                setattr(kind, "__getattribute__", getter)  # noqa: B010
            else:
                delattr(kind, "__getattribute__")
