"""A callback that steps a finished run's env pool in timed turns, for benchmarks/simulators/steps.py."""

import json
import time
from pathlib import Path

import numpy as np

from harness.rl import Callback

POLL_S = 0.05


class TimedTurns(Callback):
    """Plays the `folder`'s actions each time that a file there asks for it, and writes down the seconds."""

    def __init__(self, folder: str, turns: int) -> None:
        self._folder = folder
        self._turns = turns

    def on_end(self) -> None:
        folder = Path(self._folder)
        actions = self._as_the_agents(json.loads((folder / "actions.json").read_text()))
        (folder / "ready").write_text("ready")
        for turn in range(self._turns):
            while not (folder / f"{turn}.asked").exists():
                time.sleep(POLL_S)
            (folder / f"{turn}.seconds").write_text(str(self._play(actions)))

    def _play(self, actions: np.ndarray) -> float:
        pool = self.run.collector().pool
        pool.truncate()
        began = time.perf_counter()
        for action in actions:
            pool.prepare()
            pool.step(action)
        return time.perf_counter() - began

    def _as_the_agents(self, own_units: list[object]) -> np.ndarray:
        """Returns each action as a batch of one, in the units in which an agent gives it."""
        pool = self.run.collector().pool
        interface = pool.description["interface"]
        spec = pool.spec.actions
        flat = np.reshape(np.array(own_units, float), (len(own_units), -1))
        scaled = (flat - interface["offset"]) / interface["scale"]
        return scaled.astype(spec.dtype).reshape(-1, 1, *spec.shape)
