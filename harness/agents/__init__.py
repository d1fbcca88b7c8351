"""One module for each agent, over RLlib's modules and losses. Every reach into RLlib lives here."""

import os

from harness import closed_ray

os.environ.update(closed_ray.QUIET | closed_ray.LOOPBACK)
