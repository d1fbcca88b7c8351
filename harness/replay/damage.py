"""Describes the damage that a check of the store finds, and the transitions that are gone for good."""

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
        self.log = log
        self.record = record


class Spans:
    """A set of numbers, kept as rising spans that do not touch."""

    def __init__(self, spans: list[Span] | None = None) -> None:
        self.spans: list[Span] = []
        for span in spans or ():
            self.add(span)

    def add(self, span: Span) -> None:
        start, stop = span
        if start >= stop:
            return
        others = []
        for other_start, other_stop in self.spans:
            if other_start <= stop and start <= other_stop:
                start = min(start, other_start)
                stop = max(stop, other_stop)
            else:
                others.append((other_start, other_stop))
        self.spans = sorted([*others, (start, stop)])

    def within(self, window: Span) -> list[Span]:
        """Returns the parts of the spans that lie in the window."""
        clipped = ((max(start, window[0]), min(stop, window[1])) for start, stop in self.spans)
        return [(start, stop) for start, stop in clipped if start < stop]

    def count(self, window: Span) -> int:
        return sum(stop - start for start, stop in self.within(window))

    def has(self, numbers: np.ndarray) -> np.ndarray:
        """Says of each number whether it is in the set."""
        return np.ravel(self.spans).searchsorted(numbers, "right") % 2 == 1

    def avoid(self, numbers: np.ndarray, window: Span) -> np.ndarray:
        """Replaces each of these numbers that is in the set by one from the rest of the window, evenly."""
        # A hash of the number picks its stand-in, so that no random stream moves.
        hashes = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)
        choices = window[1] - window[0] - self.count(window)
        picks = window[0] + hashes.astype(np.int64) % choices
        for start, stop in self.within(window):
            picks[picks >= start] += stop - start
        return np.where(self.has(numbers), picks, numbers)
