"""What a check of the store finds, and the transitions that are gone for good."""

from dataclasses import dataclass

import numpy as np

from harness.errors import Corrupt

Span = tuple[int, int]


@dataclass(frozen=True)
class Damage:
    log: str
    text: str  # the file, and what is wrong with it
    lost: Span | None = None  # the records that parity cannot bring back


class Unreadable(Corrupt):
    """A read has met a bad record."""

    def __init__(self, log: str, record: int) -> None:
        super().__init__(f"record {record:,} of the replay's {log} is damaged")
        self.log, self.record = log, record


class Spans:
    """A set of numbers, kept as rising spans that do not touch."""

    def __init__(self, spans: list[Span] | None = None) -> None:
        self.spans: list[Span] = []
        for span in spans or ():
            self.add(span)

    def add(self, span: Span) -> None:
        start, stop = span
        if start < stop:
            met = [each for each in self.spans if each[0] <= stop and start <= each[1]]
            joined = (
                min(start, *(each[0] for each in met), stop),
                max(stop, *(each[1] for each in met), start),
            )
            self.spans = sorted([*(each for each in self.spans if each not in met), joined])

    def within(self, window: Span) -> list[Span]:
        clipped = ((max(start, window[0]), min(stop, window[1])) for start, stop in self.spans)
        return [(start, stop) for start, stop in clipped if start < stop]

    def count(self, window: Span) -> int:
        return sum(stop - start for start, stop in self.within(window))

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return np.ravel(self.spans).searchsorted(numbers, "right") % 2 == 1

    def avoid(self, numbers: np.ndarray, window: Span) -> np.ndarray:
        """Replaces each of these numbers that is in the set by one from the rest of the window, evenly."""
        picks = (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)).astype(np.int64)
        picks = window[0] + picks % (window[1] - window[0] - self.count(window))
        for start, stop in self.within(window):
            picks[picks >= start] += stop - start
        return np.where(self.has(numbers), picks, numbers)
