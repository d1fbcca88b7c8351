"""Tells a steady leak from a heap that grows once and settles. Pure."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from harness.storage.memory_log import Sample
from harness.util.units import MIB, show_bytes

PARTS = 4
LEAST_GROWTH_BYTES = 16 * MIB
# Growth is steady if its slowest part is at least this share of its fastest.
STEADINESS = 0.4


@dataclass(frozen=True)
class Leak:
    process: str
    bytes_per_step: float
    bytes_per_s: float

    def __str__(self) -> str:
        rate = f"{show_bytes(self.bytes_per_step)} a step, or {show_bytes(60 * self.bytes_per_s)} a minute"
        return f"The {self.process.replace('sim', 'simulator ').strip()} leaks about {rate}."


def find(samples: Iterable[Sample], planned_bytes_each: int, capacity: int) -> list[Leak]:
    """Returns each process's leak, if it has one.

    The plan expects a trainer to grow by `planned_bytes_each` a step, until its buffer is full.
    """
    lives: dict[tuple[str, float], list[Sample]] = defaultdict(list)
    for sample in samples:
        planned = planned_bytes_each * min(sample.step, capacity) if sample.process == "trainer" else 0
        lives[sample.process, sample.started].append(sample._replace(used_bytes=sample.used_bytes - planned))
    rates = defaultdict(list)
    for (process, _), life in lives.items():
        rate = _steady_rate([sample for sample in life if sample.step != life[0].step])
        if rate:
            rates[process].append(rate)
    leaks = []
    for process, found in rates.items():
        bytes_per_step = statistics.median(per_step for per_step, _ in found)
        bytes_per_s = statistics.median(per_s for _, per_s in found)
        leaks.append(Leak(process, bytes_per_step, bytes_per_s))
    return leaks


def _steady_rate(life: list[Sample]) -> tuple[float, float] | None:
    """Returns bytes a step and bytes a second, from the middles of a life's parts, if it grows steadily."""
    if len(life) < PARTS:
        return None
    parts = [life[len(life) * part // PARTS : len(life) * (part + 1) // PARTS] for part in range(PARTS)]
    steps = _rises([statistics.median(sample.step for sample in part) for part in parts])
    seconds = _rises([statistics.median(sample.time for sample in part) for part in parts])
    sizes = _rises([statistics.median(sample.used_bytes for sample in part) for part in parts])
    if min(*steps, *seconds, *sizes) <= 0:
        return None
    slopes = [size / count for size, count in zip(sizes, steps, strict=True)]
    grown = sum(sizes)
    if min(slopes) < STEADINESS * max(slopes) or grown < LEAST_GROWTH_BYTES:
        return None
    return grown / sum(steps), grown / sum(seconds)


def _rises(values: list[float]) -> list[float]:
    return [after - before for before, after in pairwise(values)]
