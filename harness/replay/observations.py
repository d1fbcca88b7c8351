"""A numbered log of observations: their small parts as rows, and their images as frames."""

from pathlib import Path

import numpy as np

from harness.replay.damage import Span
from harness.replay.frames import Frames
from harness.replay.layout import Layout, Sizes
from harness.replay.rows import Rows

Observation = dict[str, np.ndarray]


class ObservationLog:
    def __init__(self, folder: Path, prefix: str, layout: Layout, sizes: Sizes) -> None:
        self.logs: list[Rows | Frames] = []
        self._names = list(layout.observation)
        self.vectors: Rows | None = None
        self.frames: Frames | None = None
        self._parts: list[tuple[Rows | Frames, tuple[str, ...]]] = []
        names = layout.vector_dtype.names
        if names:
            self.vectors = Rows(folder, f"{prefix}vectors", layout.vector_dtype, sizes.vectors, layout.envs)
            self.logs.append(self.vectors)
            self._parts.append((self.vectors, names))
        names = layout.frame_dtype.names
        if names:
            self.frames = Frames(folder, prefix, layout, sizes)
            self.logs += [self.frames.index, self.frames]
            self._parts.append((self.frames, names))

    def append(self, observations: Observation, count: int) -> None:
        """Adds observations. Each part has `count` rows, and no more than there are envs."""
        for log, names in self._parts:
            log.append(count, [observations[name] for name in names])

    def read(self, numbers: np.ndarray) -> Observation:
        found: Observation = dict.fromkeys(self._names, numbers)  # This only fixes the order of the keys.
        for log, names in self._parts:
            records = log.read(numbers)
            for name in names:
                found[name] = records[name]
        return found

    def forget(self, first: int) -> None:
        for log, _ in self._parts:
            log.forget(first)

    def observations_in(self, log: Rows | Frames, records: Span) -> Span:
        """Returns the observations that these records of one of its logs hold."""
        if self.frames and log in (self.frames, self.frames.index):
            return self.frames.records_in(records)
        return records
