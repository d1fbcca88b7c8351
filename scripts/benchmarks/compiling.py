"""Times a user's updates in eager torch and under `job.compiled`, by CPU time on one core."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.bench import Bench
from benchmarks.updates import LEARNERS
from harness.job import compiled

SIZES = {"small": (64, 100), "wide": (256, 256)}  # the layers' width, and the batch's rows
WARM_UP_CALLS = 3
ROUND_S = 0.2


def seconds_each(work: Callable[[], Any]) -> float:
    began = time.process_time()
    calls = 0
    while time.process_time() - began < ROUND_S:
        work()
        calls += 1
    return (time.process_time() - began) / calls


def time_update(name: str, width: int, rows: int, rounds: int) -> dict[str, float]:
    """Returns the median seconds of one update in each way. The ways take turns."""
    ways: dict[str, Callable[[], Any]] = {}
    for way in ("eager", "compiled"):
        torch.manual_seed(0)
        learner = LEARNERS[name](width)
        update = compiled(learner.update) if way == "compiled" else learner.update
        ways[way] = partial(update, *learner.batch(rows))
        for _ in range(WARM_UP_CALLS):
            ways[way]()
    times = [{way: seconds_each(work) for way, work in ways.items()} for _ in range(rounds)]
    return {way: statistics.median(each[way] for each in times) for way in ways}


def compiling(bench: Bench) -> None:
    torch.set_num_threads(1)
    for name in LEARNERS:
        for size, (width, rows) in SIZES.items():
            eager, ours = time_update(name, width, rows, bench.repeats).values()
            print(
                f"{name}, {size}: {eager * 1e6:,.0f} µs eager, and {eager / ours:.1f} times as fast compiled"
            )
