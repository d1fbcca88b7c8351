"""The typed schema behind conf/, and the ways from a command line or a run folder to it."""
