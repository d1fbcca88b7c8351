"""Reward functions for the presets, one of which keeps a count in a global."""

calls = 0


def plain(_):
    return 1.0


def counting(_):
    global calls
    calls += 1
    return float(calls > 100_000)
