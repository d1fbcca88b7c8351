"""Holds an env to its spaces and to Gymnasium's contract."""
