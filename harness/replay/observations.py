"""One env's observations, numbered in the order that it saw them."""

from pathlib import Path

import numpy as np

from harness.replay.frames import Frames
from harness.replay.layout import Layout, row_bytes
from harness.replay.rows import Rows
from harness.replay.segments import Span
from harness.trees import State

Observation = dict[str, np.ndarray]


class ObservationLog:
    def __init__(self, folder: Path, layout: Layout, env: int) -> None:
        self.count = 0
        self.age = 0  # earlier steps in this episode, counted up to 255
        self.logs: list[Rows | Frames] = []
        self._parts: list[tuple[Rows | Frames, tuple[str, ...]]] = []
        self._frames: Frames | None = None
        if names := layout.vector_dtype.names:
            per_segment = layout.per_segment(row_bytes(layout.vector_dtype), layout.envs)
            self.logs.append(Rows(folder, f"vectors{env}", layout.vector_dtype, per_segment))
            self._parts.append((self.logs[0], names))
        if names := layout.frame_dtype.names:
            self._frames = Frames(folder, layout, env)
            self.logs += [self._frames.index, self._frames]
            self._parts.append((self._frames, names))

    def append(self, observation: Observation) -> None:
        for log, names in self._parts:
            log.append(tuple(observation[name] for name in names))
        self.count += 1

    def read(self, numbers: np.ndarray) -> Observation:
        found: Observation = {}
        for log, names in self._parts:
            records = log.read(numbers)
            found |= {name: records[name] for name in names}
        return found

    def spans(self, oldest: int) -> dict[str, Span]:
        """The records of each log that hold the observations from `oldest` on."""
        spans = {log.files.log: (oldest, self.count) for log in self.logs}
        if self._frames:
            chunks = (oldest // self._frames.per_chunk, self._frames.index.count)
            spans |= {self._frames.files.log: chunks, self._frames.index.files.log: chunks}
        return spans

    def save(self) -> State:
        open_chunk = self._frames.open_chunk() if self._frames else None
        return {"count": self.count, "age": self.age, "open_chunk": open_chunk}

    def load(self, state: State) -> None:
        self.count, self.age = state["count"], state["age"]
        if self._frames:
            self._frames.load_open_chunk(state["open_chunk"])
