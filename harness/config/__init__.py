"""The typed schema behind conf/, and the ways from a command line or a run folder to it."""

DEFINITIONS_MODULE = "harness_definitions"  # what env.definitions is imported as
