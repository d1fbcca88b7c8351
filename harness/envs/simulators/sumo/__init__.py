"""`env=sumo`: one traffic light of a SUMO net, with sumo-rl's phases, observations and rewards."""

from harness.envs.simulators.sumo.env import TrafficLight
from harness.envs.simulators.sumo.timing import TimedObservation, controller

__all__ = ["TimedObservation", "TrafficLight", "controller"]
