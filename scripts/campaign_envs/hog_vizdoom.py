"""Registers ViZDoom's envs, in a process that takes all memory when hog.py is told to."""

import hog  # noqa: F401
import vizdoom.gymnasium_wrapper  # noqa: F401
