"""RLlib's replay buffer in our checkpoints, since RLlib's own leave it out. Nothing is pickled."""

import math
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import gymnasium
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.execution.segment_tree import MinSegmentTree, SumSegmentTree
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer
from ray.rllib.utils.serialization import gym_space_from_dict, gym_space_to_dict

from harness.job import packing
from harness.job.packing import Form, Packer
from harness.util.trees import State

# A new buffer makes these for itself. Its generator is not seeded, so it has no stream to go on with.
NOT_SAVED = ("metrics", "rng")
TRIAL_SLOTS = 2**12
# Episodes may become shorter than the probe's, and each has a cost of its own.
MARGIN = 1.25
# The trial saves once. In a run, the heap still holds pages that earlier saves have freed.
SLOT_MARGIN = 1.5
# What a transition's entries in the buffer's indices add to a checkpoint, and to memory while it is written.
INDEX_SAVED_BYTES = 64
INDEX_SAVING_BYTES = 128


class SavedBuffer:
    """Saves the buffer's attributes: episodes, priorities and counters. Give it to `run.track`."""

    def __init__(self, buffer: Any, config: Any, report_loss: Callable[[str], None]) -> None:
        self._buffer = buffer
        self._settings = config.replay_buffer_config
        self._report_loss = report_loss
        several = partial(MultiAgentEpisode, agent_to_module_mapping_fn=config.policy_mapping_fn)
        self._packer = Packer(
            {
                "episode": _by_attributes(SingleAgentEpisode, SingleAgentEpisode),
                "multi-agent episode": _by_attributes(MultiAgentEpisode, several),
                "lookback": _by_attributes(InfiniteLookbackBuffer, InfiniteLookbackBuffer),
                "sum tree": _by_attributes(SumSegmentTree, partial(SumSegmentTree, 1)),
                "min tree": _by_attributes(MinSegmentTree, partial(MinSegmentTree, 1)),
                "space": Form(gymnasium.Space, _described, _built),
            }
        )

    def state_dict(self) -> list[State]:
        columns = self._packed(self._buffer)
        for name in sorted(self._packer.lost):
            self._report_loss(f"A restart puts None in place of each {name} in RLlib's replay buffer.")
        return columns

    def load_state_dict(self, columns: list[State]) -> None:
        _put(self._buffer, self._packer.unpack(columns))

    def measure(self) -> dict[str, int]:
        """Returns what a slot and a transition add to a checkpoint, and to memory while one is written.

        A slot costs that whether it is filled or not: a prioritized buffer has its trees from the start.
        """
        small_heap_bytes, small_saved_bytes = self._trial(TRIAL_SLOTS)
        large_heap_bytes, large_saved_bytes = self._trial(2 * TRIAL_SLOTS)
        episodes = list(self._buffer.episodes)
        steps = max(1, sum(map(len, episodes)))
        # With only a few steps, what is allocated once would count as their cost.
        copies = math.ceil(TRIAL_SLOTS / steps)
        steps *= copies
        with _tracing() as peak_bytes:
            saved_bytes = packing.size_bytes(self._packer.pack(episodes * copies))
            saving_bytes = peak_bytes()
        slots_heap_bytes = max(0, large_heap_bytes - small_heap_bytes)
        return {
            "heap_bytes_each_slot": int(SLOT_MARGIN * slots_heap_bytes / TRIAL_SLOTS),
            "saved_bytes_each_slot": (large_saved_bytes - small_saved_bytes) // TRIAL_SLOTS,
            "saving_bytes_each": int(MARGIN * saving_bytes / steps) + INDEX_SAVING_BYTES,
            "saved_bytes_each": int(MARGIN * saved_bytes / steps) + INDEX_SAVED_BYTES,
        }

    def _trial(self, capacity: int) -> tuple[int, int]:
        """Returns the memory that it takes to make and to save a new buffer, and the size that is saved."""
        with _tracing() as peak_bytes:
            buffer = from_config(ReplayBuffer, self._settings | {"capacity": capacity})
            # A buffer for several policies makes its trees when it gets its first episode.
            buffer.add(list(islice(self._buffer.episodes, 1)))
            saved_bytes = packing.size_bytes(self._packed(buffer))
            return peak_bytes(), saved_bytes

    def _packed(self, buffer: Any) -> list[State]:
        state = {name: value for name, value in _attributes(buffer).items() if name not in NOT_SAVED}
        return self._packer.pack(state)


@contextmanager
def _tracing() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the most memory that the block has allocated so far."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _by_attributes(kind: type, make: Callable[[], Any]) -> Form:
    """Returns a form that stores an object as its attributes.

    RLlib's own `get_state` encodes the spaces anew for each episode, and leaves some objects whole.
    """

    def to_plain(objects: list[Any]) -> list[State]:
        return list(map(_attributes, objects))

    def from_plain(states: list[State]) -> list[Any]:
        return [_put(make(), state) for state in states]

    return Form(kind, to_plain, from_plain)


def _attributes(part: Any) -> State:
    """Returns all but the functions, which a new object has too."""
    slots = {name: getattr(part, name) for name in getattr(part, "__slots__", ()) if hasattr(part, name)}
    found = slots | getattr(part, "__dict__", {})
    return {name: value for name, value in found.items() if not callable(value)}


def _put(part: Any, state: State) -> Any:
    for name, value in state.items():
        present = getattr(part, name, None)
        if isinstance(present, defaultdict):
            present.clear()
            present.update(value)
        else:
            setattr(part, name, value)
    return part


def _described(spaces: list[Any]) -> list[Any]:
    """Describes the first copy of each space, and lets the others name it. Each episode has copies."""
    places: dict[str, int] = {}
    described: list[Any] = []
    for place, space in enumerate(spaces):
        first = places.setdefault(repr(space), place)
        described.append(_description(space) if first == place else first)
    return described


def _description(space: Any) -> State | None:
    """Returns None for a kind of space that RLlib cannot describe. An episode works without its spaces."""
    try:
        return gym_space_to_dict(space)
    except ValueError:
        return None


def _built(described: list[Any]) -> list[Any]:
    spaces: list[Any] = []
    for each in described:
        if isinstance(each, int):
            spaces.append(spaces[each])
        else:
            spaces.append(gym_space_from_dict(each) if each else None)
    return spaces
