"""The env of env=sumo, in a process that takes all memory when hog.py is told to."""

import hog  # noqa: F401

from harness.envs.simulators.sumo import TrafficLight

__all__ = ["TrafficLight"]
