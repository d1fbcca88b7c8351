"""Writes a policy as one C file, from the graph that torch traces of it."""
