"""The default networks and losses on vectors, worked out with no module calls and no autograd.

For a small network those cost several times its arithmetic. The weights are still the RLlib module's own,
and a test holds each update here to the stock Learner's.
"""
