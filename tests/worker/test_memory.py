import mmap

import psutil

from harness.units import MIB
from harness.worker.memory import Spikes


def test_a_spike_that_is_over_before_the_next_reading_is_still_seen():
    spikes, us = Spikes(), [psutil.Process()]
    spikes.since_last(us)
    with mmap.mmap(-1, 200 * MIB, mmap.MAP_PRIVATE) as memory:
        memory[:: mmap.PAGESIZE] = bytes(200 * MIB // mmap.PAGESIZE)
    assert 190 * MIB < spikes.since_last(us) < 210 * MIB
    assert spikes.since_last(us) < 10 * MIB
