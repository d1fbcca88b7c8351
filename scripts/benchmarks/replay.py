"""The replay store beside cpprb's, RLlib's and Stable-Baselines3's buffers."""

import ctypes
import gc
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil

from benchmarks import buffers
from benchmarks.bench import Bench, ratio, row, spread
from harness.host.runtimes.base import worker_environment
from harness.util.units import MIB, show_bytes
from harness.worker.keeper.memory import Spikes, read_processes

PONG_PLAYED = 20_000
PONG_STORED = 10**6
VECTORS_STORED = 200_000
LONG_RUN = 5 * 10**6
NEW_STEPS = 10_000
ROUNDS = 11
ROUND_S = 0.1


def replay(bench: Bench) -> None:
    environment = worker_environment(1)  # Every contender gets a trainer's allocator settings.
    for option, name in {-1: "MALLOC_TRIM_THRESHOLD_", -3: "MALLOC_MMAP_THRESHOLD_"}.items():
        ctypes.CDLL(None).mallopt(option, int(environment[name]))
    bench = Bench(bench.root, [], ROUNDS)
    row("measure", "harness", "peer", "its figure", "ratio")
    _sizes_and_samples(bench, "Pong", buffers.pong(PONG_PLAYED), PONG_STORED, PONG_PLAYED, 32)
    _sizes_and_samples(bench, "vector", buffers.vectors(), VECTORS_STORED, VECTORS_STORED, 256)
    _saving(bench, buffers.vectors())


def _sizes_and_samples(
    bench: Bench, name: str, play: buffers.Play, steps: int, peer_steps: int, size: int
) -> None:
    for peer in (buffers.cpprb, buffers.rllib):
        peer(play, 100)  # So that their imports are not counted.
    with bench.folder() as folder:
        before = _heap_bytes()
        ours = buffers.Ours(folder, play, steps)
        ours.add(steps)
        ours.save()
        heap_each = (_heap_bytes() - before) / steps
        stored_each = ours.folder.disk_bytes() / steps
        peers = {}
        for peer in (buffers.cpprb, buffers.rllib):
            before = _heap_bytes()
            peers[peer.__name__] = peer(play, peer_steps)
            theirs = f"{(_heap_bytes() - before) / peer_steps:,.0f}"
            row(
                f"bytes for a {name} transition",
                f"{stored_each:.0f} on disk, {heap_each:.1f} heap",
                peer.__name__,
                theirs,
            )
        samplers = {
            "harness": partial(ours.sample, size),
            "cpprb": partial(peers["cpprb"].sample, size, beta=0.4),
            "rllib": partial(peers["rllib"].sample, size, n_step=1, beta=0.4, lookback=play.frame_stack - 1),
        }
        for sample in samplers.values():
            sample()  # RLlib builds its tree at the first.
        found = bench.interleave({who: partial(_milliseconds, sample) for who, sample in samplers.items()})
        for who in peers:
            figures = (
                spread(found["harness"], 2),
                who,
                spread(found[who], 2),
                ratio(found["harness"], found[who]),
            )
            row(f"ms for a prioritized sample of {size} {name}", *figures)


def _saving(bench: Bench, play: buffers.Play) -> None:
    from stable_baselines3.common.save_util import save_to_pkl

    with bench.folder() as folder:
        ours = buffers.Ours(folder / "ours", play, LONG_RUN)
        ours.add(LONG_RUN)
        save_theirs = partial(save_to_pkl, folder / "theirs.pkl", buffers.sb3(play, LONG_RUN))
        saving = _extra_bytes(ours.save)
        restoring = _extra_bytes(buffers.Ours(folder / "ours", play, LONG_RUN).restore)
        extra = f"{show_bytes(saving)} to save, {show_bytes(restoring)} to restore"
        row(
            f"extra memory at {LONG_RUN:,} steps",
            extra,
            "sb3",
            f"{_extra_bytes(save_theirs) / MIB:.0f} MiB to save",
        )

        def pause() -> float:
            os.sync()  # The peer leaves its file unsynced, and our sync would wait for it.
            ours.add(NEW_STEPS)
            return _milliseconds(ours.save, 0)

        found = bench.interleave({"harness": pause, "sb3": lambda: _milliseconds(save_theirs, 0)})
        figures = spread(found["harness"]), "sb3", spread(found["sb3"]), ratio(found["harness"], found["sb3"])
        row(f"ms to save, with {NEW_STEPS:,} new steps", *figures)


def _milliseconds(action: Callable[[], object], least_s: float = ROUND_S) -> float:
    start = time.perf_counter()
    count = 0
    while not count or time.perf_counter() - start < least_s:
        action()
        count += 1
    return (time.perf_counter() - start) / count * 1000


def _heap_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return read_processes([psutil.Process()]).used_bytes


def _extra_bytes(action: Callable[[], Any]) -> int:
    """Returns the peak above what is held afterwards, by the kernel's mark, which counts mapped files too."""
    us = [psutil.Process()]
    look = partial(Spikes().around, partial(read_processes, us), us)
    _heap_bytes()
    look()
    action()
    _heap_bytes()
    return look()[1]
