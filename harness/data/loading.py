"""Fills a new store with the data of replay.start_from.

A store takes one step of every env at a time. So with several envs the data first goes to a spool file, from
which each env gets an equal share. Idle steps lead into each share, so that its frame stacks are whole.
"""

import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from harness.config.schema import Config
from harness.data import survey
from harness.data.pieces import PIECE_BYTES
from harness.data.reading import Block, Reader
from harness.envs.spec import Interface, Spec
from harness.replay.layout import Layout
from harness.replay.observations import Observation
from harness.replay.store import Store
from harness.util import durable

ONLY_ENV = np.arange(1)


def load(
    store: Store,
    config: Config,
    spec: Spec,
    interface: Interface,
    spool_folder: Path,
    beat: Callable[[], None],
) -> None:
    """Adds all of the data to an empty store. Raises Refused if it is not what replay.checksum names."""
    assert config.replay.start_from
    reader = Reader(config, spec, interface, beat)
    blocks = reader.blocks(Path(config.replay.start_from))
    if store.layout.envs == 1:
        for block in blocks:
            _add_to_only_env(store, block)
    else:
        with (
            durable.writing(spool_folder),
            tempfile.TemporaryFile(dir=spool_folder) as steps_file,
            tempfile.TemporaryFile(dir=spool_folder) as firsts_file,
        ):
            spool = Spool(store.layout, steps_file, firsts_file)
            spool.write(blocks)
            _deal_out(spool, store, survey.lead_steps(config), beat)
    found = reader.survey()
    survey.require_room(config, found, store.layout.capacity)
    print(f"The replay starts with {found.describe()}.")


def _add_to_only_env(store: Store, block: Block) -> None:
    if block.age == 0:
        store.begin_many(ONLY_ENV, block.first)
    for step, is_idle in enumerate(block.idle.tolist()):
        row = slice(step, step + 1)
        seen = {name: part[row] for name, part in block.observations.items()}
        idle = block.idle[row] if is_idle else None
        store.add(block.actions[row], block.rewards[row], block.terminated[row], seen, idle=idle)


class Spool:
    """The data as two files of fixed-size records: the steps, and each episode's first observation."""

    def __init__(self, layout: Layout, steps_file: IO[bytes], firsts_file: IO[bytes]) -> None:
        self.count = 0  # of steps
        self._steps_file = steps_file
        self._firsts_file = firsts_file
        self._seen_dtype = np.dtype(
            [(name, each.dtype, each.shape) for name, each in layout.observation.items()]
        )
        self.step_dtype = np.dtype(
            [
                ("seen", self._seen_dtype),
                ("action", layout.action.dtype, layout.action.shape),
                ("reward", "<f4"),
                ("terminated", "?"),
                ("idle", "?"),
                ("begins", "?"),
                ("episode", "<i8"),
            ]
        )

    def write(self, blocks: Iterable[Block]) -> None:
        episode = -1
        for block in blocks:
            steps = np.zeros(len(block.rewards), self.step_dtype)
            if block.age == 0:
                episode += 1
                steps["begins"][0] = True
                self._firsts_file.write(self._packed(block.first).tobytes())
            steps["seen"] = self._packed(block.observations)
            steps["action"] = block.actions
            steps["reward"] = block.rewards
            steps["terminated"] = block.terminated
            steps["idle"] = block.idle
            steps["episode"] = episode
            self._steps_file.write(steps.tobytes())
            self.count += len(steps)

    def steps(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the steps of rising `numbers`, which have no gaps."""
        first = int(numbers[0])
        found = _read(self._steps_file, self.step_dtype, first, int(numbers[-1]) - first + 1)
        return found[numbers - first]

    def seen_before(self, number: int) -> Observation:
        """Returns the observation on which a step was taken, as a batch of one."""
        step = _read(self._steps_file, self.step_dtype, number, 1)
        if step["begins"][0]:
            return parts_of(_read(self._firsts_file, self._seen_dtype, int(step["episode"][0]), 1))
        return parts_of(_read(self._steps_file, self.step_dtype, number - 1, 1)["seen"])

    def _packed(self, observations: Observation) -> np.ndarray:
        records = np.zeros(len(next(iter(observations.values()))), self._seen_dtype)
        for name, part in observations.items():
            records[name] = part
        return records


def parts_of(records: np.ndarray) -> Observation:
    return {name: records[name] for name in records.dtype.names or ()}


def _read(file: IO[bytes], dtype: np.dtype, first: int, count: int) -> np.ndarray:
    file.seek(first * dtype.itemsize)
    return np.frombuffer(file.read(count * dtype.itemsize), dtype)


def _deal_out(spool: Spool, store: Store, lead_steps: int, beat: Callable[[], None]) -> None:
    """Gives each env the next equal share of the steps. Where there is no step, the nearest is idle."""
    envs = store.layout.envs
    share = math.ceil(spool.count / envs)
    rounds_at_once = max(1, PIECE_BYTES // (envs * spool.step_dtype.itemsize))
    for start in range(-lead_steps, share, rounds_at_once):
        beat()
        rounds = np.arange(start, min(share, start + rounds_at_once))
        wanted = rounds[:, None] + share * np.arange(envs)
        numbers = wanted.clip(0, spool.count - 1)
        steps = np.stack([spool.steps(own) for own in numbers.T], axis=1)
        idle = steps["idle"] | (rounds[:, None] < 0) | (wanted != numbers)
        begins = steps["begins"] | (rounds[:, None] == -lead_steps)
        for place, row in enumerate(steps):
            for env in np.flatnonzero(begins[place]).tolist():
                store.begin_many(np.array([env]), spool.seen_before(int(numbers[place, env])))
            store.add(
                row["action"], row["reward"], row["terminated"], parts_of(row["seen"]), idle=idle[place]
            )
