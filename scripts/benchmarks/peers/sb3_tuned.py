"""Stable-Baselines3 on two cores: it tries each set-up for a turn, and goes on with the fastest."""

from collections.abc import Iterator
from contextlib import closing
from itertools import product

import torch

from benchmarks.peers import baselines, sb3
from benchmarks.peers.turns import take_turn, warm_up
from harness.config.schema import Config


def train(config: Config) -> Iterator[int]:
    rates = {}
    for isolated, channels_last in product((False, True), repeat=2):
        with closing(baselines.make_envs(config, isolated=isolated)) as envs:
            counts = baselines.learn(sb3.make_model(config, envs, channels_last=channels_last))
            step = warm_up(counts, config)
            for threads in (1, 2):
                torch.set_num_threads(threads)
                turn = take_turn(counts, step)
                step += turn.steps
                rates[isolated, channels_last, threads] = turn.per_s
                print(f"set-up: {_describe(isolated, channels_last, threads)}: {turn.per_s:.0f} steps/s")
    isolated, channels_last, threads = max(rates, key=rates.__getitem__)
    print(f"set-up: kept {_describe(isolated, channels_last, threads)}", flush=True)
    torch.set_num_threads(threads)
    with closing(baselines.make_envs(config, isolated=isolated)) as envs:
        yield from baselines.learn(sb3.make_model(config, envs, channels_last=channels_last))


def _describe(isolated: bool, channels_last: bool, threads: int) -> str:
    kind = "SubprocVecEnv" if isolated else "DummyVecEnv"
    order = "last" if channels_last else "first"
    return f"{kind}, channels {order}, threads={threads}"
