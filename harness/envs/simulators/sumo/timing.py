"""An observation with the age of the phase, and the fixed-time plan that needs nothing else."""

from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.simulators.sumo import packages

CLOCK_S = 100  # the age of a phase that reads as 1
# For the default task: how long each phase lasts with its yellow, and the entries of an observation.
PHASE_S = (10, 20)
OBSERVATION_SIZE = 12


class TimedObservation:
    """sumo-rl's default observation, and last the time since the light began its latest change."""

    def __init__(self, signal: Any) -> None:
        self._signal = signal
        self._default = packages.sumo_rl().environment.observations.DefaultObservationFunction(signal)

    def __call__(self) -> np.ndarray:
        age = min(1.0, self._signal.time_since_last_phase_change / CLOCK_S)
        return np.append(self._default(), np.float32(age))

    def observation_space(self) -> spaces.Box:
        (size,) = self._default.observation_space().shape
        return spaces.Box(0.0, 1.0, (size + 1,), np.float32)


def controller(observation: np.ndarray) -> int:
    """Returns the phase that fixed-time lights show next, on the default task.

    Its greens of 8 s and 18 s are in the ratio of the two roads' traffic.
    """
    if np.shape(observation) != (OBSERVATION_SIZE,):
        raise ValueError("This fixed-time plan is for the default net and observation of env=sumo.")
    phase = int(np.argmax(observation[: len(PHASE_S)]))
    age_s = round(float(observation[-1]) * CLOCK_S)
    return phase if age_s < PHASE_S[phase] else (phase + 1) % len(PHASE_S)
