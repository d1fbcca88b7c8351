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
        self._names, self._frames = list(layout.observation), None
        self._parts: list[tuple[Rows | Frames, tuple[str, ...]]] = []
        if names := layout.vector_dtype.names:
            self.logs.append(
                Rows(folder, f"{prefix}vectors", layout.vector_dtype, sizes.vectors, layout.envs)
            )
            self._parts.append((self.logs[0], names))
        if names := layout.frame_dtype.names:
            self._frames = Frames(folder, prefix, layout, sizes)
            self.logs += [self._frames.index, self._frames]
            self._parts.append((self._frames, names))

    def append(self, observations: Observation, count: int) -> None:
        """Each part has `count` rows, and no more than there are envs."""
        for log, names in self._parts:
            log.append(count, [observations[name] for name in names])

    def read(self, numbers: np.ndarray) -> Observation:
        found: Observation = dict.fromkeys(self._names, numbers)  # For their order.
        for log, names in self._parts:
            records = log.read(numbers)
            for name in names:
                found[name] = records[name]
        return found

    def forget(self, first: int) -> None:
        for log, _ in self._parts:
            log.forget(first)

    def observations_in(self, log: Rows | Frames, records: Span) -> Span:
        is_chunks = self._frames and log in (self._frames, self._frames.index)
        return self._frames.records_in(records) if self._frames and is_chunks else records
