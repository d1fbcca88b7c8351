"""What the checks of exactness cost: a start beside the first release's, and the trail beside training."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import archives
from benchmarks.bench import Bench, ratio, row, spread
from bootstrap import ROOT
from harness.config.compose import compose
from harness.job import Job
from harness.rl.loop import Loop
from harness.storage.folder import RunFolder
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import TrainerTask

PRESETS = ["agent=dqn env=carla_stub", "agent=ppo env=cartpole"]
TRAILED = {"bench_cartpole": 15_000, "bench_ppo": 12_288, "bench_sac": 1500, "bench_pixels": 1500}


def start(bench: Bench) -> None:
    row("a run of ten steps, with its probe", "seconds", "the first release's", "ratio")
    with tempfile.TemporaryDirectory(dir=bench.root) as folder:
        archives.unpack(ROOT / "tests/data/release-1.tar.xz", folder)
        release = Path(folder, "source", "docker")
        release.symlink_to(ROOT / "docker")
        for preset in PRESETS:
            sources = {"ours": ROOT, "release": release.parent}
            found = bench.interleave(
                {name: partial(_start_s, bench, preset, path) for name, path in sources.items()}
            )
            row(
                f"`{preset}`",
                spread(found["ours"], 1),
                spread(found["release"], 1),
                ratio(found["ours"], found["release"]),
            )


def trail(bench: Bench) -> None:
    row("workload", "the trail's share of the time, in percent")
    for name, steps in TRAILED.items():
        row(f"`{name}`", spread([100 * _trail_share(bench, name, steps) for _ in range(bench.repeats)], 2))


def _start_s(bench: Bench, preset: str, source: Path) -> float:
    with tempfile.TemporaryDirectory(dir=bench.root) as folder:
        command = [sys.executable, "-m", "harness", *preset.split(), "train.steps=10", "runtime=local"]
        environment = os.environ | {"PYTHONPATH": str(source), "HARNESS_CACHE": f"{folder}/cache"}
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        return time.perf_counter() - began


def _trail_share(bench: Bench, name: str, steps: int) -> float:
    """Returns the trail's share of the time, timed call by call: the machine drifts by more than it costs."""
    config = compose(
        [f"+experiment={name}", f"train.steps={steps}", "replay.capacity=20000", *bench.overrides]
    )
    spent: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = method(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        return call

    with tempfile.TemporaryDirectory(dir=bench.root) as folder:
        RunFolder(Path(folder)).make_subfolders()
        run = Job(Link(TrainerTask(folder=folder, config=config.for_workers()), Path(folder), lambda _: None))
        loop = Loop(run)
        for method in ("after_turn", "saved"):
            setattr(run.trail, method, timed(getattr(run.trail, method)))
        began = time.perf_counter()
        loop.train()
        return sum(spent) / (time.perf_counter() - began)
