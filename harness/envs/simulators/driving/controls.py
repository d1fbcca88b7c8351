"""The two action spaces, as throttle, steering and brake."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

THROTTLES = (0.0, 0.3, 0.6, 1.0)
STEERS = (0.0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75)


class Control(NamedTuple):
    throttle: float
    steer: float  # to the right
    brake: float = 0.0


CHOICES = (*(Control(throttle, steer) for throttle in THROTTLES for steer in STEERS), Control(0.0, 0.0, 1.0))


def action_space(continuous: bool) -> spaces.Space[Any]:
    """Returns the action space. A continuous action is a pedal, which brakes below zero, and the steering."""
    return spaces.Box(-1, 1, (2,), np.float32) if continuous else spaces.Discrete(len(CHOICES))


def control(action: Any) -> Control:
    if np.ndim(action) == 0:
        return CHOICES[int(action)]
    pedal, steer = np.clip(action, -1, 1).tolist()
    return Control(max(pedal, 0.0), steer, max(-pedal, 0.0))
