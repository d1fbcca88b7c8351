"""A co-simulation FMU of FMI 2 or 3 as an env, through FMPy, and a small task of our own."""

from harness.envs.simulators.fmu.env import Fmu
from harness.envs.simulators.fmu.tanks import controller

__all__ = ["Fmu", "controller"]
