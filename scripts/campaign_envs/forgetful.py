"""Importing this leaves the replay sampler's random stream out of checkpoints. The campaign must notice."""

import numpy as np

from harness.replay.samplers import Uniform

Uniform.save = lambda self: {"rng": np.random.default_rng(0).bit_generator.state}  # type: ignore[method-assign]
