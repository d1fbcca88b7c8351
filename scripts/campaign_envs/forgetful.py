"""Importing this leaves the replay sampler's highest priority out of checkpoints. The campaign must notice."""

from harness.replay.samplers import Prioritized

_save = Prioritized.save
Prioritized.save = lambda self: _save(self) | {"highest": 1.0}  # type: ignore[method-assign]
