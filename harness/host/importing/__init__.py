"""Turns the configs of RLlib and of RL Zoo into experiment files. Nothing of such a file is ever run."""
