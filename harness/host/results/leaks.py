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
    """The plan expects a trainer to grow by `planned_bytes_each` a step, until its buffer is full."""
    lives: dict[tuple[str, float], list[Sample]] = defaultdict(list)
    for sample in samples:
        planned = planned_bytes_each * min(sample.step, capacity) if sample.process == "trainer" else 0
        lives[sample.process, sample.started].append(sample._replace(used_bytes=sample.used_bytes - planned))
    rates = defaultdict(list)
    for (process, _), life in lives.items():
        rate = _steady_rate([sample for sample in life if sample.step != life[0].step])
        if rate:
            rates[process].append(rate)
    return [
        Leak(process, *map(statistics.median, zip(*found, strict=True))) for process, found in rates.items()
    ]


def _steady_rate(life: list[Sample]) -> tuple[float, float] | None:
    """Bytes a step and bytes a second, from the middle of each of a life's parts."""
    if len(life) < PARTS:
        return None
    parts = [life[len(life) * part // PARTS : len(life) * (part + 1) // PARTS] for part in range(PARTS)]
    middles = [
        [
            statistics.median(getattr(sample, name) for sample in part)
            for name in ("step", "time", "used_bytes")
        ]
        for part in parts
    ]
    rises = [[after - before for before, after in zip(*pair, strict=True)] for pair in pairwise(middles)]
    if any(min(rise) <= 0 for rise in rises):
        return None
    slopes = [size / steps for steps, _, size in rises]
    (steps, seconds, grown) = map(sum, zip(*rises, strict=True))
    is_steady = min(slopes) >= STEADINESS * max(slopes)
    return (grown / steps, grown / seconds) if is_steady and grown >= LEAST_GROWTH_BYTES else None
