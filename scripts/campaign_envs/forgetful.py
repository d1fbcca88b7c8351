"""Importing this leaves the exploration's random stream out of checkpoints. The campaign must notice."""

import numpy as np

from harness.agents.base import BuiltIn

_save = BuiltIn.state_dict
_fresh = np.random.default_rng(0).bit_generator.state
BuiltIn.state_dict = lambda self: _save(self) | {"exploration": dict(_fresh)}  # type: ignore[method-assign]
