"""Writes episodes as a Minari dataset in HDF5, a piece at a time. Pictures are stored without loss."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.serialization import serialize_space

from harness.data import hdf5, seals
from harness.data.minari_reading import NOT_FROM_RESET
from harness.data.pieces import Piece, Start, Steps
from harness.data.sources import HDF5_FILE, METADATA, OURS
from harness.data.units import Units
from harness.envs.spec import MASK
from harness.envs.wrapping.conversions import Path as Keys
from harness.errors import Refused
from harness.replay.layout import MIN_FRAME_BYTES
from harness.replay.observations import Observation
from harness.util import durable
from harness.util.units import KIB

CHUNK_BYTES = 64 * KIB

Arrays = dict[str, np.ndarray]  # by their names in an episode's group


class Writer:
    def __init__(self, units: Units) -> None:
        self.steps = 0
        self.episodes = 0
        self.headless_episodes = 0  # which lack their first steps
        self._units = units
        self._part_names = {
            name: _name("observations", units.interface.paths[name], units.observation_space)
            for name in units.spec.inputs
        }
        if MASK in units.spec.observation:
            self._part_names[MASK] = f"infos/{MASK}"
        self._action_names = [_name("actions", path, units.action_space) for path in units.action_paths]

    def write(
        self, folder: Path, pieces: Iterable[Piece], metadata: dict[str, Any], notes: dict[str, Any]
    ) -> None:
        """Makes the dataset's folder. `notes` are for whoever loads it into a run again."""
        data = folder / "data"
        episodes = _by_episode(pieces)
        with durable.writing(data):
            data.mkdir(parents=True)
            for first in episodes:
                with h5py.File(data / HDF5_FILE, "a", track_order=True, locking=False) as file:
                    for episode in chain([first], islice(episodes, hdf5.EPISODES_FOR_EACH_OPENING)):
                        self._write_episode(file, episode)
        if not self.steps:
            raise Refused("The run's replay is empty.")
        metadata = metadata | {
            "total_episodes": self.episodes,
            "total_steps": self.steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": serialize_space(self._units.observation_space),
            "action_space": serialize_space(self._units.action_space),
            "dataset_size": round((data / HDF5_FILE).stat().st_size / 1e6, 1),
            "minari_version": minari.__version__,
            OURS: notes,
        }
        durable.write(data / METADATA, json.dumps(metadata).encode())
        seals.add(folder)

    def _write_episode(self, file: Any, pieces: Iterator[Any]) -> None:
        start: Start = next(pieces)
        group = file.create_group(f"episode_{self.episodes}")
        group.create_group("infos")
        arrays = self._arrays(next(pieces))
        for name, first in self._named(start.observations).items():
            arrays[name] = np.concatenate([first, arrays[name]])
        grows = False
        total_reward = 0.0
        for following in chain(pieces, [None]):
            if following:
                grows = True
            else:
                arrays["truncations"][-1] = not arrays["terminations"][-1]
            for name, array in arrays.items():
                _append(group, name, array, grows=grows)
            total_reward += arrays["rewards"].sum()
            if following:
                arrays = self._arrays(following)

        steps = len(group["rewards"])
        group.attrs.update({"id": self.episodes, "total_steps": steps, "rewards_sum": total_reward})
        if not start.is_reset:
            group.attrs[NOT_FROM_RESET] = True
            self.headless_episodes += 1
        self.episodes += 1
        self.steps += steps

    def _named(self, observations: Observation) -> Arrays:
        return {stored: observations[name] for name, stored in self._part_names.items()}

    def _arrays(self, steps: Steps) -> Arrays:
        return {
            **self._named(steps.observations),
            **dict(zip(self._action_names, steps.actions, strict=True)),
            "rewards": steps.rewards.astype(np.float64),
            "terminations": steps.terminated,
            "truncations": steps.truncated.copy(),
        }


def _by_episode(pieces: Iterable[Piece]) -> Iterator[Iterator[Piece]]:
    """Yields each episode's pieces, which must be used up before the next episode is asked for."""
    begun = 0

    def episode_of(piece: Piece) -> int:
        nonlocal begun
        begun += isinstance(piece, Start)
        return begun

    return (own for _, own in groupby(pieces, episode_of))


def _name(root: str, path: Keys, space: Any) -> str:
    """Returns the name that Minari gives to the array at this path in a space."""
    names = [root]
    for key in path:
        if "/" in str(key):
            raise Refused(f"Minari cannot store the key {key!r}, since it has a slash.")
        if isinstance(space, spaces.Tuple):
            names.append(hdf5.tuple_key(key))
            space = space.spaces[int(key)]
        else:
            names.append(str(key))
            space = space[str(key)]
    return "/".join(names)


def _append(group: Any, name: str, array: np.ndarray, *, grows: bool) -> None:
    """Adds rows to one of an episode's arrays. One that never `grows` needs no index of chunks."""
    if name in group:
        stored = group[name]
        stored.resize(len(stored) + len(array), axis=0)
        stored[-len(array) :] = array
        return
    options: dict[str, Any] = {}
    is_picture = array.ndim > 2 and array[0].nbytes >= MIN_FRAME_BYTES
    if grows or is_picture:
        rows = min(len(array), max(1, CHUNK_BYTES // array[0].nbytes))
        options = {"chunks": (rows, *array.shape[1:]), "maxshape": (None, *array.shape[1:])}
    if is_picture:
        options |= {"compression": "gzip", "compression_opts": 1}
    group.create_dataset(name, data=array, **options)
