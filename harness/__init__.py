"""Reinforcement-learning runs that fit their memory budget and survive being killed."""

__version__ = "0.1.0"
