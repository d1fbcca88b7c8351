"""Makes the real simulators' envs, in a process that takes all memory when hog.py is told to."""

from typing import Any

import gymnasium
import hog  # type: ignore[import-not-found]  # noqa: F401

from harness.envs.simulators.energyplus import EnergyPlus
from harness.envs.simulators.fmu import Fmu
from harness.envs.simulators.sumo import TrafficLight

__all__ = ["EnergyPlus", "Fmu", "TrafficLight", "vizdoom"]


def vizdoom(**kwargs: Any) -> gymnasium.Env[Any, Any]:
    return gymnasium.make("vizdoom.gymnasium_wrapper:VizdoomBasic-v1", disable_env_checker=True, **kwargs)
