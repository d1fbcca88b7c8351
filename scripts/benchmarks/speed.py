"""Steps a second beside stock RLlib, Stable-Baselines3 and bare torch, and what safety costs."""

from functools import partial

from benchmarks.bench import Bench, python, ratio, row, spread
from harness.supervise.runtimes.base import worker_environment

PEERS = {
    "bench_cartpole": ("sb3", "rllib", "bare"),
    "bench_pixels": ("sb3", "rllib", "bare"),
    "bench_ppo": ("sb3", "rllib"),
    "bench_sac": ("sb3", "rllib"),
    "bench_td3": ("sb3",),
}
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


def peer_rate(peer: str, *overrides: str) -> float:
    """The limits get the harness's allocator settings. Other tools run as they come, on one thread."""
    environment = worker_environment(1)
    if peer not in ("bare", "unguarded"):
        environment = {name: value for name, value in environment.items() if name.endswith("_THREADS")}
    return float(python("-m", "benchmarks.peers", peer, *overrides, environment=environment).split()[-1])
