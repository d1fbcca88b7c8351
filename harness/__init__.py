"""Reinforcement-learning runs that fit their memory budget and survive being killed."""

from harness.storage import renames

__version__ = "0.1.0"

renames.install()
