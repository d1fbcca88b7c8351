"""Where a worker is and that it moves, in shared memory: cheap at every step, and true after a kill."""

import mmap
from enum import IntEnum
from pathlib import Path

# The cells, in order. The setters index them by number, since they run at every step.
FIELDS = ("step", "beats", "phase", "rebuilt_steps", "rebuilding", "evaluating")


class Phase(IntEnum):
    STARTING = 0
    WORKING = 1
    ENV_START = 2
    ENV = 3
    SAVING = 4
    ITERATING = 5  # inside RLlib's own loop, which gives no sign of life until it returns
    CLOSING = 6  # after the last turn, where a user's code may take any time


_IN_ENV = Phase.ENV.value  # Looking it up in the enum takes longer than a beat.


class Heartbeat:
    def __init__(self, scratch: Path, *, create: bool = False) -> None:
        path = scratch / "pulse"
        if create:
            path.write_bytes(bytes(8 * len(FIELDS)))
        with path.open("r+b") as file:
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def beat(self, phase: Phase) -> None:
        self._cells[1] += 1
        self._cells[2] = phase

    def beat_in_env(self, step: int) -> None:
        """Notes that the env takes the step after this one."""
        cells = self._cells
        cells[0] = step
        cells[1] += 1
        cells[2] = _IN_ENV

    def set_step(self, step: int) -> None:
        self._cells[0] = step

    def set_rebuilt(self, steps: int, *, under_way: bool = False) -> None:
        """Notes that `steps` were played again to rebuild the episodes that are still going."""
        self._cells[3] = steps
        self._cells[4] = under_way

    def set_evaluating(self, episode: int) -> None:
        """Notes which episode of an evaluation is being played, counted from 1. Zero means training."""
        self._cells[5] = episode

    def read(self) -> dict[str, int]:
        return dict(zip(FIELDS, self._cells.tolist(), strict=True))
