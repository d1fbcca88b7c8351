"""How our agents update their networks: through RLlib's module and loss, or as laid out by hand.

Each agent has one `Updates` object, and `choice.py` decides which. The module named after an agent has its
update in torch, which `traces.py` runs through the compiler if it can. The one named `compiled_...` lays it
out by hand as a program of `harness.kernels`. Its weights are still the RLlib module's own, and a test holds
both kinds to the updates of RLlib's Learner.
"""
