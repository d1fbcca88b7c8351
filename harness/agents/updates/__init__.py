"""How our agents update their networks: in torch through RLlib's module and loss, or compiled.

Each agent has one `Updates` object, and `choice.py` decides which. The module named after an agent has its
update in torch. The one named `compiled_...` lays it out by hand as a program of `harness.kernels`, so that
one call does all of it. Its weights are still the RLlib module's own, and a test holds both kinds to the
updates of RLlib's Learner.
"""
