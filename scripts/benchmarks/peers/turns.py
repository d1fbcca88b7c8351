"""Times a peer's training. Each peer's `train` yields the steps taken so far, only after whole updates."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from harness.config.schema import Config

TURN_S = 2.5
WARM_STEPS = 20  # of learning, in which all that a peer compiles has been called


class Turn(NamedTuple):
    steps: int
    seconds: float
    cpu_seconds: float

    @property
    def per_s(self) -> float:
        return self.steps / self.seconds

    @property
    def per_cpu_s(self) -> float:
        return self.steps / self.cpu_seconds


def warm_up(counts: Iterator[int], config: Config) -> int:
    warm_step = getattr(config.agent, "learning_starts", 0) + WARM_STEPS
    return next(step for step in counts if step >= warm_step)


def take_turn(counts: Iterator[int], first: int, least_s: float = TURN_S) -> Turn:
    start = time.perf_counter()
    cpu_start = time.process_time()
    last = next(step for step in counts if time.perf_counter() - start >= least_s)
    return Turn(last - first, time.perf_counter() - start, time.process_time() - cpu_start)
