"""Every random stream, derived from the run's one seed. Neighbouring seeds share no stream."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The numbers are part of every result: add to them, and never change one."""

    WEIGHTS = 1
    EXPLORATION = 2
    SAMPLING = 3
    EPISODES = 4
    EVALUATION = 5
    CONSTRUCTION = 6
    GLOBAL = 7
    REPLAY = 8


def generator(seed: int, stream: Stream) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream,))))


def derive(seed: int, stream: Stream, index: int = 0) -> int:
    """A seed of 31 bits, which fits the C `int` that simulators take."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, index)).generate_state(1)[0] >> 1)
