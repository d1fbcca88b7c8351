"""A replay buffer's rows in a checkpoint."""

from typing import Any

import numpy as np

from harness.job.packing import Packer
from harness.util.trees import State

# The attributes that have a row for each step, as an array or a dict of arrays.
ROWS = (
    "observations",
    "next_observations",
    "actions",
    "rewards",
    "dones",
    "timeouts",
    "ep_start",
    "ep_length",
)
INFOS = "infos"  # HerReplayBuffer's: a dict for each step
INFO_BYTES = 512  # about what a copy of one takes


def buffer_of(model: Any) -> Any:
    """Returns the replay buffer, or None for an on-policy model, whose buffer is empty between turns."""
    return getattr(model, "replay_buffer", None)


def filled_rows(buffer: Any, packer: Packer) -> State:
    """Returns the rows that are in use, and the one after, which may hold the last one's next observation."""
    count = buffer.buffer_size if buffer.full else buffer.pos + 1
    state: State = {}
    for name, rows in _rows(buffer).items():
        if isinstance(rows, dict):
            state[name] = {key: each[:count] for key, each in rows.items()}
        else:
            state[name] = rows[:count]
    if _keeps_infos(buffer):
        state[INFOS] = packer.pack(buffer.infos[:count])
    return state


def refill(buffer: Any, saved: State) -> None:
    if INFOS in saved:
        saved = saved | {INFOS: Packer().unpack(saved[INFOS])}
    _refill(vars(buffer), saved)


def growth_bytes(model: Any, steps: int) -> int:
    """Returns the memory that the model's buffer comes to take in so many steps."""
    buffer = buffer_of(model)
    if buffer is None:
        return 0
    size_bytes = 0
    for rows in _rows(buffer).values():
        if isinstance(rows, dict):
            size_bytes += sum(each.nbytes for each in rows.values())
        else:
            size_bytes += rows.nbytes
    if _keeps_infos(buffer):
        size_bytes += INFO_BYTES * buffer.infos.size
    return int(size_bytes * min(1, steps / model.buffer_size))


def _rows(buffer: Any) -> dict[str, Any]:
    return {name: vars(buffer)[name] for name in ROWS if vars(buffer).get(name) is not None}


def _keeps_infos(buffer: Any) -> bool:
    return getattr(buffer, "copy_info_dict", False)


def _refill(own: dict[str, Any], saved: State) -> None:
    for key, value in saved.items():
        if isinstance(value, dict):
            _refill(own[key], value)
        elif isinstance(value, np.ndarray):
            own[key][: len(value)] = value
        else:
            own[key] = value
