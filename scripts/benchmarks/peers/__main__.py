"""`python -m benchmarks.peers PEER OVERRIDE...` prints that peer's steps a second."""

import importlib
import sys
import time

import torch

from harness.config.compose import compose

SECONDS = 8.0

if __name__ == "__main__":
    config = compose(sys.argv[2:])
    torch.set_num_threads(config.train.threads)
    counts = importlib.import_module(f"benchmarks.peers.{sys.argv[1]}").train(config)
    warm_step = getattr(config.agent, "learning_starts", 0) + 20
    first, start = next(step for step in counts if step >= warm_step), time.perf_counter()
    seconds = 0 if sys.argv[1] == "unguarded" else SECONDS
    last = next(step for step in counts if time.perf_counter() - start >= seconds)
    print((last - first) / (time.perf_counter() - start))
