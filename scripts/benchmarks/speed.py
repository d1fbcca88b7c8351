"""Steps a second beside other trainers, and what safety, overlap and portable runs cost or bring."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice

from benchmarks import cores
from benchmarks.bench import ON_GPU, Bench, ratio, row, spread
from benchmarks.peers.turns import Turn
from bootstrap import ROOT
from harness.host.runtimes.base import worker_environment

PEERS = {
    "cartpole": ("sb3", "sbx", "bare"),
    "ppo": ("sb3", "sbx", "rltools", "rejax"),
    "ppo_many": ("sb3", "sbx", "rltools"),
    "ppo_vector": ("sb3", "sbx", "rejax"),
    "sac": ("sb3", "sbx", "rltools"),
    "sac_small": ("sb3", "sbx", "rltools", "rejax"),
    "td3": ("sb3", "sbx", "rltools"),
    "pixels": ("sb3", "sbx", "bare"),
}
# Steps, and steps between checkpoints, where a config's own would be timed too briefly or too long.
LENGTHS = {"cartpole": (48000, 16000), "pixels": (1200, 600), "ppo": (143360, 20480), "td3": (2000, 1000)}
RLLIB_WORKLOADS = ("cartpole", "ppo", "sac", "pixels")
PORTABLE_WORKLOADS = ("cartpole", "ppo", "sac", "td3", "pixels")
# Of the single-file PPO. The first checkpoint starts the clock, and they fall about as often as by default.
TURN_STEPS = 512
WARM_TURNS = 10
TURNS = 100
# Short of the first evaluation, and with five times the usual checkpoints.
MAIN_JOB = ["agent=dqn", "env=carla_stub", "train.steps=2200", "checkpoint.every_steps=1100"]
TWO_CORES = ["train.overlap=true"]
GPU_CORES = 4
# Steps between checkpoints. Two such stretches are run, and the second is timed.
GPU_STRETCHES = {"cartpole": 8000, "sac": 2000, "pixels": 2000, "pong_ppo": 4096}


def speed(bench: Bench, *workloads: str) -> None:
    _on_one_core(bench, {workload: PEERS[workload] for workload in workloads or PEERS})


def rllib(bench: Bench) -> None:
    _on_one_core(bench, dict.fromkeys(RLLIB_WORKLOADS, ("rllib",)))


def pong(bench: Bench, *agents: str) -> None:
    """Times Pong on two cores, by the clock."""
    row("workload", "steps/s", "SB3's", "ratio")
    for workload in (f"pong_{agent}" for agent in agents or ("dqn", "ppo")):
        found = _race(bench, 2, workload, ("sb3_tuned",))
        ours = _by_clock(found[workload])
        theirs = _by_clock(found["sb3_tuned"])
        row(f"bench_{workload}", spread(ours), spread(theirs), ratio(ours, theirs))


def gpu(bench: Bench, *workloads: str) -> None:
    """Times all contenders on the GPU, by the clock, since waiting for it takes CPU time."""
    row("workload", "steps/s", "SB3's", "ratio", "SBX's", "ratio")
    for workload in workloads or GPU_STRETCHES:
        stretch = GPU_STRETCHES[workload]
        own = [
            *ON_GPU,
            "train.overlap=false",
            f"train.steps={2 * stretch}",
            f"checkpoint.every_steps={stretch}",
        ]
        found = _race(replace(bench, overrides=own + bench.overrides), GPU_CORES, workload, ("sb3", "sbx"))
        ours, *peers = map(_by_clock, found.values())
        row(f"bench_{workload}", spread(ours), *(f"{spread(its)} | {ratio(ours, its)}" for its in peers))


def safety(bench: Bench) -> None:
    """Times the main job's loop alone on one core, the whole job there, and the whole job on two."""

    def unguarded() -> Turn:
        with cores.peer("unguarded", 1, *MAIN_JOB, *bench.overrides) as take_turn:
            return take_turn()

    guarded = partial(cores.time_run, bench)
    contenders: dict[str, Callable[[], Turn]] = {
        "its loop in one bare process, on one core": unguarded,
        "with container, sidecar, supervisor and checkpoints": partial(guarded, 1, *MAIN_JOB),
        f"on two cores, with {' '.join(TWO_CORES)}": partial(guarded, 2, *MAIN_JOB, *TWO_CORES),
    }
    found = bench.interleave(contenders)
    row("main job", "steps/s", "ratio to the row above", "steps a CPU second")
    above = None
    for name, turns in found.items():
        rates = _by_clock(turns)
        row(name, spread(rates), ratio(rates, above) if above else "", spread(_by_cpu(turns)))
        above = rates


def portable(bench: Bench, *workloads: str) -> None:
    row("workload", "steps a CPU second, portable", "not portable", "ratio")
    for workload in workloads or PORTABLE_WORKLOADS:
        measure = partial(cores.time_run, bench, 1, *_experiment(workload))
        found = bench.interleave({on: partial(measure, f"train.portable={on}") for on in ("true", "false")})
        with_it, without = map(_by_cpu, found.values())
        row(f"bench_{workload}", spread(with_it), spread(without), ratio(with_it, without))


def script(bench: Bench) -> None:
    """Times examples/ppo.py as a user runs it, and the same file without the harness, over the same steps."""
    ours = [
        "agent=script",
        "agent.path=ppo.py",
        f"env.code={ROOT / 'examples'}",
        "env=cartpole",
        "train.envs=4",
    ]
    ours += [f"train.steps={TURNS * TURN_STEPS}", f"checkpoint.every_steps={WARM_TURNS * TURN_STEPS}"]
    found = bench.interleave({"harness": lambda: bench.rate(*ours), "plain": _plain_ppo_rate})
    row("steps/s under the harness", "without it", "ratio")
    row(spread(found["harness"]), spread(found["plain"]), ratio(found["harness"], found["plain"]))


def _plain_ppo_rate() -> float:
    """Returns the steps a second of the PPO without the harness, which prints a line after each turn."""
    threads = {name: value for name, value in worker_environment(1).items() if name.endswith("_THREADS")}
    command = [sys.executable, str(ROOT / "scripts/benchmarks/peers/plain_ppo.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | threads) as plain:
        assert plain.stdout
        times = [time.perf_counter() for _ in islice(plain.stdout, TURNS)]
        plain.kill()
    return (TURNS - WARM_TURNS) * TURN_STEPS / (times[TURNS - 1] - times[WARM_TURNS - 1])


def _on_one_core(bench: Bench, peers: dict[str, tuple[str, ...]]) -> None:
    row("workload", "steps a CPU second", "steps/s", "peer", "its steps a CPU second", "ratio")
    for workload, names in peers.items():
        found = _race(bench, 1, workload, names)
        rates = _by_cpu(found[workload])
        start = [f"bench_{workload}", spread(rates), spread(_by_clock(found[workload]))]
        for name in names:
            theirs = _by_cpu(found[name])
            row(*start, name, spread(theirs), ratio(rates, theirs))
            start = [""] * len(start)


def _race(bench: Bench, count: int, workload: str, peers: tuple[str, ...]) -> dict[str, list[Turn]]:
    """Times each contender on `count` cores. The peers take their sizes from the workload's config."""
    overrides = _experiment(workload)
    contenders: dict[str, Callable[[], Turn]] = {workload: partial(cores.time_run, bench, count, *overrides)}
    with ExitStack() as started:
        for name in peers:
            contenders[name] = started.enter_context(cores.peer(name, count, *overrides, *bench.overrides))
        return bench.interleave(contenders)


def _experiment(workload: str) -> list[str]:
    overrides = [f"+experiment=bench_{workload}"]
    if workload in LENGTHS:
        steps, every_steps = LENGTHS[workload]
        overrides += [f"train.steps={steps}", f"checkpoint.every_steps={every_steps}"]
    return overrides


def _by_clock(turns: list[Turn]) -> list[float]:
    return [turn.per_s for turn in turns]


def _by_cpu(turns: list[Turn]) -> list[float]:
    return [turn.per_cpu_s for turn in turns]
