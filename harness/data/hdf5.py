"""Reads the episodes of a Minari dataset in HDF5."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from harness.data.pieces import Column
from harness.data.sources import HDF5_FILE
from harness.envs.wrapping.conversions import Path as Keys
from harness.errors import Refused

# The library keeps what it has met of a file in memory until that is closed.
EPISODES_FOR_EACH_OPENING = 200


def tuple_key(index: int | str) -> str:
    return f"_index_{index}"


class Hdf5Episode:
    def __init__(self, name: str, group: Any, is_reset: bool) -> None:
        self.name = name
        self.is_reset = is_reset
        self._group = group

    def column(self, keys: Keys) -> Column | None:
        node = self._group
        for key in keys:
            if not isinstance(node, h5py.Group):
                return None
            node = node.get(tuple_key(key) if tuple_key(key) in node else str(key))
        if not isinstance(node, h5py.Dataset):
            return None
        taken = 0

        def take(count: int) -> np.ndarray:
            nonlocal taken
            taken += count
            return node[taken - count : taken]

        holds_bytes = np.uint8 in (node.dtype, h5py.check_vlen_dtype(node.dtype))
        return Column(node.name.lstrip("/"), node.shape, take, holds_bytes)


def episodes(folder: Path, count: int, not_from_reset: str) -> Iterator[Hdf5Episode]:
    """Yields each episode, which can be read until the next is asked for."""
    for first in range(0, count, EPISODES_FOR_EACH_OPENING):
        with h5py.File(folder / HDF5_FILE, "r", locking=False) as file:
            for number in range(first, min(count, first + EPISODES_FOR_EACH_OPENING)):
                name = f"episode_{number}"
                if name not in file:
                    raise Refused(f"Its metadata counts {count:,} episodes, and {HDF5_FILE} has no {name}.")
                group = file[name]
                yield Hdf5Episode(name, group, is_reset=not group.attrs.get(not_from_reset, False))
