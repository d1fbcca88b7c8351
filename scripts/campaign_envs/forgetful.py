"""Importing this leaves the exploration's random stream out of checkpoints. The campaign must notice."""

import numpy as np

from harness.agents.base import Agent

_save, _fresh = Agent.save, np.random.default_rng(0).bit_generator.state
Agent.save = lambda self: _save(self) | {"exploration": _fresh}  # type: ignore[method-assign]
