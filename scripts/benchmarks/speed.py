"""Steps a second beside stock RLlib, Stable-Baselines3 and bare torch, and what safety costs."""

import os
import subprocess
import sys
import time
from functools import partial
from itertools import islice

from benchmarks.bench import Bench, python, ratio, row, spread
from bootstrap import ROOT
from harness.supervise.runtimes.base import worker_environment

PEERS = {
    "bench_cartpole": ("sb3", "rllib", "bare"),
    "bench_pixels": ("sb3", "rllib", "bare"),
    "bench_ppo": ("sb3", "rllib"),
    "bench_sac": ("sb3", "rllib"),
    "bench_td3": ("sb3",),
}
# Of the single-file PPO. The first checkpoint starts the clock, and they fall about as often as by default.
TURN_STEPS, WARM_TURNS, TURNS = 512, 10, 100
# Short of the first evaluation, and with five times the usual checkpoints.
MAIN_JOB = ["agent=dqn", "env=carla_stub", "train.steps=2200", "checkpoint.every_steps=1100"]


def speed(bench: Bench, *workloads: str) -> None:
    row("workload", "harness", "peer", "its steps/s", "ratio")
    for workload in workloads or PEERS:
        overrides = [f"+experiment={workload}", *bench.overrides]
        peers = {peer: partial(peer_rate, peer, *overrides) for peer in PEERS[workload]}
        found = bench.interleave({"harness": partial(bench.rate, overrides[0]), **peers})
        for peer in peers:
            row(
                workload,
                spread(found["harness"]),
                peer,
                spread(found[peer]),
                ratio(found["harness"], found[peer]),
            )


def safety(bench: Bench) -> None:
    """The main job on one core's worth of threads and on two, beside its loop alone."""
    found = bench.interleave(
        {
            "the loop in one bare process": partial(peer_rate, "unguarded", *MAIN_JOB, *bench.overrides),
            "container, sidecar, supervisor, checkpoints": partial(bench.rate, *MAIN_JOB),
            "the same with train.threads=2": partial(bench.rate, *MAIN_JOB, "train.threads=2"),
        }
    )
    row("main job", "steps/s", "ratio to the row above")
    above = None
    for name, rates in found.items():
        row(name, spread(rates), ratio(rates, above) if above else "")
        above = rates


def script(bench: Bench) -> None:
    """examples/ppo.py as a user runs it, beside the same file without the harness, over the same steps."""
    ours = [
        "agent=script",
        "agent.path=ppo.py",
        f"env.code={ROOT / 'examples'}",
        "env=cartpole",
        "train.envs=4",
    ]
    ours += [f"train.steps={TURNS * TURN_STEPS}", f"checkpoint.every_steps={WARM_TURNS * TURN_STEPS}"]
    found = bench.interleave({"harness": partial(bench.rate, *ours), "plain": _plain_ppo_rate})
    row("steps/s under the harness", "without it", "ratio")
    row(spread(found["harness"]), spread(found["plain"]), ratio(found["harness"], found["plain"]))


def _plain_ppo_rate() -> float:
    """It prints a line at the end of each turn."""
    threads = {name: value for name, value in worker_environment(1).items() if name.endswith("_THREADS")}
    command = [sys.executable, str(ROOT / "scripts/benchmarks/peers/plain_ppo.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | threads) as plain:
        assert plain.stdout
        times = [time.perf_counter() for _ in islice(plain.stdout, TURNS)]
        plain.kill()
    return (TURNS - WARM_TURNS) * TURN_STEPS / (times[TURNS - 1] - times[WARM_TURNS - 1])


def peer_rate(peer: str, *overrides: str) -> float:
    """The limits get the harness's allocator settings. Other tools run as they come, on one thread."""
    environment = worker_environment(1)
    if peer not in ("bare", "unguarded"):
        environment = {name: value for name, value in environment.items() if name.endswith("_THREADS")}
    return float(python("-m", "benchmarks.peers", peer, *overrides, environment=environment).split()[-1])
