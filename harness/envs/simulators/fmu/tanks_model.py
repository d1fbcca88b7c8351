"""Four coupled water tanks, as a model that pythonfmu packs into an FMU. It imports nothing of the harness.

Each pump feeds one lower tank directly, and the other through an upper tank that drains into it.
"""

import math
import random
from typing import Any

from pythonfmu import DefaultExperiment, Fmi2Causality, Fmi2Slave, Fmi2Variability, Integer, Real

GUID = "0b9f6d1c-52c7-4f0e-9a57-7d2f3c1e8a64"
OUTFLOW = 0.04  # metres of level each second, at a level of 1 m
PUMP_GAIN = 1.2  # a pump's full flow, as a multiple of that
HEIGHT_M = 1.0
LONGEST_SOLVER_STEP_S = 1.0
TARGETS_M = (0.25, 0.7)
TARGETS_LAST_S = 100.0


class Tanks(Fmi2Slave):
    default_experiment = DefaultExperiment(start_time=0.0, stop_time=400.0, step_size=2.0)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.guid = GUID  # Each process packs its own copy, and they are all one FMU.
        self.pump1 = 0.0
        self.pump2 = 0.0
        self.level1 = 0.4
        self.level2 = 0.4
        self.upper1 = 0.05
        self.upper2 = 0.05
        self.target1 = 0.0
        self.target2 = 0.0
        self.start_level1 = 0.4
        self.start_level2 = 0.4
        self.direct_share = 0.65  # of a pump's flow, which goes straight to its lower tank
        self.target_seed = 0
        self.period = -1  # of the present targets

        for name in ("pump1", "pump2"):
            self.register_variable(Real(name, causality=Fmi2Causality.input))
        for name in ("level1", "level2", "upper1", "upper2", "target1", "target2"):
            self.register_variable(Real(name, causality=Fmi2Causality.output))
        parameter = {"causality": Fmi2Causality.parameter, "variability": Fmi2Variability.fixed}
        for name in ("start_level1", "start_level2", "direct_share"):
            self.register_variable(Real(name, **parameter))
        self.register_variable(Integer("target_seed", **parameter))
        # pythonfmu saves only what is registered.
        self.register_variable(Integer("period", variability=Fmi2Variability.discrete))

    def exit_initialization_mode(self) -> None:
        self.level1 = self.start_level1
        self.level2 = self.start_level2
        self._set_targets(0)

    def do_step(self, current_time: float, step_size: float) -> bool:
        count = math.ceil(step_size / LONGEST_SOLVER_STEP_S)
        for _ in range(count):
            self._flow(step_size / count)
        self._set_targets(int((current_time + step_size) // TARGETS_LAST_S))
        return True

    def _flow(self, seconds: float) -> None:
        """Takes one step of Euler's method."""
        rate = OUTFLOW * seconds
        direct = PUMP_GAIN * self.direct_share
        crossed = PUMP_GAIN - direct
        drain1 = math.sqrt(self.upper1)
        drain2 = math.sqrt(self.upper2)
        self.level1 = _held(self.level1 + rate * (direct * self.pump1 + drain1 - math.sqrt(self.level1)))
        self.level2 = _held(self.level2 + rate * (direct * self.pump2 + drain2 - math.sqrt(self.level2)))
        self.upper1 = _held(self.upper1 + rate * (crossed * self.pump2 - drain1))
        self.upper2 = _held(self.upper2 + rate * (crossed * self.pump1 - drain2))

    def _set_targets(self, period: int) -> None:
        if period != self.period:
            self.period = period
            source = random.Random(f"{self.target_seed} {period}")
            self.target1 = source.uniform(*TARGETS_M)
            self.target2 = source.uniform(*TARGETS_M)


def _held(level: float) -> float:
    return min(max(level, 0.0), HEIGHT_M)
