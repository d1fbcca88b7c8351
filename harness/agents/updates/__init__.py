"""The default networks and losses as programs of `harness.kernels`: one call for a whole update.

The weights are still the RLlib module's own, and a test holds each update here to the stock Learner's.
"""
