"""Speed and heap as the buffer grows, and a buffer that is four times its memory cap."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.bench import LOADS, Bench, finish, ratio, row, spread
from benchmarks.peers.unguarded import advance, make_loop
from driver import Run
from harness.config.compose import compose
from harness.host.plan.slowdown import evict
from harness.rl.loop import Loop
from harness.storage import memory_log
from harness.storage.folder import RunFolder
from harness.util.units import GIB, show_bytes

DQN = ["agent=dqn", "env=cartpole", "train.envs=16", "eval.every_steps=0"]
TURNS = 21
TURN_STEPS = 400
SIDE = 168
CAP_BYTES = GIB
COLD_STEPS = 300


def scale(bench: Bench) -> None:
    """Times two trainers with full buffers, which take short turns in this process."""
    with bench.folder() as first, bench.folder() as second:
        small = _filled(first, 10**5)
        large = _filled(second, 10**6)
        found = replace(bench, repeats=TURNS).interleave(
            {"small": partial(_rate, small), "large": partial(_rate, large)}
        )
    row("steps/s at a capacity of 100,000", "at 1,000,000", "ratio")
    row(spread(found["small"]), spread(found["large"]), ratio(found["large"], found["small"]))


def heap(bench: Bench) -> None:
    """Measures the heap over a million steps through a buffer of 50,000."""
    load = [
        "replay.capacity=50000",
        "train.steps=1e6",
        "agent.update_every_steps=64",
        "checkpoint.every_steps=50000",
    ]
    with bench.run(*DQN, *load) as run:
        samples = list(memory_log.read(RunFolder(finish(run).path)))
    for start, end in ((100_000, 200_000), (500_000, 600_000), (900_000, 10**6)):
        row(
            f"steps {start:,} to {end:,}",
            f"{max(each.used_bytes for each in samples if start < each.step < end) / 2**20:.1f} MiB",
        )


def cold(bench: Bench) -> None:
    """Times one run on random pictures, under a small cap from a cold cache, and under a large one."""
    capacity = 4 * CAP_BYTES // (SIDE * SIDE * 3)
    load = [
        *LOADS,
        "env.id=loads:Noise-v0",
        f"env.kwargs.size={SIDE}",
        f"replay.capacity={capacity}",
        "eval.every_steps=0",
    ]
    load += [
        f"agent.learning_starts={capacity}",
        f"train.steps={capacity}",
        f"checkpoint.every_steps={capacity}",
    ]
    with bench.run(*load, f"budget.memory={CAP_BYTES}", "runtime=docker") as run:
        predicted = finish(run).record["plan"]["predicted_slowdown"]

        def rate(*, in_ram: bool) -> float:
            evict(run.path / "replay")
            if not in_ram:
                return _go_on(run, COLD_STEPS, f"budget.memory={CAP_BYTES}")
            for path in (run.path / "replay").iterdir():
                path.read_bytes()
            return _go_on(run, COLD_STEPS, f"budget.memory={8 * CAP_BYTES}")

        found = bench.interleave({"warm": partial(rate, in_ram=True), "cold": partial(rate, in_ram=False)})
        stored = show_bytes(RunFolder(run.path).disk_bytes())
    row("on disk", "steps/s in RAM", f"under {show_bytes(CAP_BYTES)}, cold", "slowdown", "predicted")
    row(
        stored,
        spread(found["warm"]),
        spread(found["cold"]),
        ratio(found["warm"], found["cold"]),
        f"{predicted:.2f}",
    )


def _filled(path: Path, capacity: int) -> Loop:
    """Returns a trainer whose buffer has random transitions, which is ten times as quick as playing them."""
    trainer = make_loop(
        compose([*DQN[:2], f"replay.capacity={capacity}", "agent.normalize_observations=false"]), path
    )
    store = trainer.replay.store
    for number, observation in enumerate(np.random.default_rng(0).normal(0, 0.1, (capacity, 4))):
        if number % 200 == 0:
            store.begin(0, {"observation": observation})
        store.add(np.array(number % 2), 1.0, False, {"observation": observation})
    advance(trainer, 2000)
    return trainer


def _rate(trainer: Loop) -> float:
    start = time.process_time()
    advance(trainer, TURN_STEPS)
    return TURN_STEPS / (time.process_time() - start)


def _go_on(run: Run, steps: int, *overrides: str) -> float:
    """Resumes the run, and returns the steps a second from then to its last checkpoint."""
    finish(run.resume(f"train.steps={run.record['steps'] + steps}", *overrides))
    start = run.events("resume")[-1]
    end = run.events("checkpoint")[-1]
    return (end["step"] - start["step"]) / (end["time"] - start["time"])
