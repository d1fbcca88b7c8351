"""A building in EnergyPlus, from a config alone. See docs/energyplus.md."""

from harness.envs.simulators.energyplus.env import EnergyPlus
from harness.envs.simulators.energyplus.office import controller

__all__ = ["EnergyPlus", "controller"]
