"""Every random stream, derived from the run's one seed. Neighbouring seeds share no stream."""

from enum import IntEnum
from functools import lru_cache

import numpy as np

_WORD = 2**32 - 1


class Stream(IntEnum):
    """What a stream is for. The numbers are part of every result: add to them, and never change one."""

    WEIGHTS = 1
    EXPLORATION = 2
    SAMPLING = 3
    EPISODES = 4
    EVALUATION = 5  # the episodes that choose a policy during training
    CONSTRUCTION = 6
    GLOBAL = 7
    REPLAY = 8
    TEST = 9  # the episodes of `eval`, which have chosen nothing
    CONSTANTS = 10  # in place of the seeds that a user's code gives


def generator(seed: int, stream: Stream) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream,))))


def derive(seed: int, stream: Stream, index: int = 0) -> int:
    """Returns a seed of 31 bits, which fits the C `int` that simulators take."""
    if index > _WORD:
        return int(np.random.SeedSequence(seed, spawn_key=(stream, index)).generate_state(1)[0] >> 1)
    # The same, at a twentieth of the cost: only the last round of SeedSequence's mixing sees the index.
    pooled, salt, factor = _before_index(seed, stream)
    word = (index ^ salt) * factor & _WORD
    word = (pooled - 0x4973F715 * (word ^ word >> 16)) & _WORD
    word = (word ^ word >> 16 ^ 0x8B51F9DD) * (0x8B51F9DD * 0x58F38DED) & _WORD
    return (word ^ word >> 16) >> 1


def of_episode(seed: int, stream: Stream, eval_seed: int, episode: int) -> int:
    """Returns the seed of an evaluation's episode.

    It depends on the run's seed too. Were the seeds of a group to share their episodes, the luck of those
    would be in every score alike, and no interval over seeds would show it.
    """
    return derive(seed, stream, eval_seed * (_WORD + 1) + episode)


@lru_cache(16)
def _before_index(seed: int, stream: Stream) -> tuple[int, int, int]:
    """Returns the state of SeedSequence's mixing just before it takes the index in."""
    words = max(4, -(-seed.bit_length() // 32)) + 1
    salt = 0x43B0D7E5 * 0x931E8875 ** (4 * words) & _WORD
    pooled = int(np.random.SeedSequence(seed, spawn_key=(stream,)).pool[0])
    return 0xCA01F9DD * pooled, salt, salt * 0x931E8875 & _WORD
