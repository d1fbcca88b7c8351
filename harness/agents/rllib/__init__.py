"""Any algorithm of RLlib, in RLlib's own loop: `agent=rllib`."""
