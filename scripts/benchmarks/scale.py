"""Speed and heap as the buffer grows, and a buffer that is four times its memory cap."""

from contextlib import AbstractContextManager
from functools import partial

from benchmarks.bench import LOADS, Bench, finish, ratio, row, spread
from driver import Run
from harness.plan.slowdown import evict
from harness.runs import memory_log
from harness.runs.folder import RunFolder
from harness.units import GIB, show_bytes

DQN = ["agent=dqn", "env=cartpole", "train.envs=16", "eval.every_steps=0"]
TIMED_STEPS = 8000
SIDE, CAP_BYTES, COLD_STEPS = 168, GIB, 300


def scale(bench: Bench) -> None:
    """Two full buffers, of which one is ten times the other, take turns to go on learning."""
    with _filled(bench, 10**5) as small, _filled(bench, 10**6) as large:
        for run in (small, large):
            finish(run)
        found = bench.interleave(
            {"small": partial(_go_on, small, TIMED_STEPS), "large": partial(_go_on, large, TIMED_STEPS)}
        )
    row("steps/s at a capacity of 100,000", "at 1,000,000", "ratio")
    row(spread(found["small"]), spread(found["large"]), ratio(found["large"], found["small"]))


def heap(bench: Bench) -> None:
    """A million steps through a buffer of 50,000."""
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
    """Random pictures: one run under a small cap from a cold cache, and under a large one."""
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
            for path in (run.path / "replay").iterdir() if in_ram else ():
                path.read_bytes()
            return _go_on(run, COLD_STEPS, f"budget.memory={8 * CAP_BYTES if in_ram else CAP_BYTES}")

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


def _filled(bench: Bench, capacity: int) -> AbstractContextManager[Run]:
    keys = ("replay.capacity", "agent.learning_starts", "train.steps", "checkpoint.every_steps")
    return bench.run(*DQN, *(f"{key}={capacity}" for key in keys))


def _go_on(run: Run, steps: int, *overrides: str) -> float:
    """Steps a second from the resume to its last checkpoint."""
    finish(run.resume(f"train.steps={run.record['steps'] + steps}", *overrides))
    start, end = run.events("resume")[-1], run.events("checkpoint")[-1]
    return (end["step"] - start["step"]) / (end["time"] - start["time"])
