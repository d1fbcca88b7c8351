"""SBX: Stable-Baselines3's loop, with updates that JAX compiles."""

from collections.abc import Iterator

import jax
import sbx

from benchmarks.peers import baselines
from harness.config.schema import Config


def train(config: Config) -> Iterator[int]:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # On one core, a second thread only costs.
    counts = baselines.learn(baselines.make_model(sbx, config, baselines.make_envs(config)))
    next(counts)  # PPO warms up for two rollouts, in case the second compiles again.
    yield from counts
