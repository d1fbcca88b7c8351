"""What every benchmark needs: throwaway runs, interleaved repeats, and their spread."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bootstrap import ROOT
from driver import Run

T = TypeVar("T")
LOADS = ["env=gym", f"env.code={ROOT / 'scripts' / 'benchmark_envs'}"]
ON_GPU = ["budget.gpus=1", "budget.memory=8GiB"]
PATHS = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "scripts")])}


@dataclass(frozen=True)
class Bench:
    root: Path
    overrides: list[str]
    repeats: int

    @contextmanager
    def folder(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(prefix="bench-", dir=self.root))
        yield folder
        shutil.rmtree(folder)  # A failed one is kept.

    @contextmanager
    def run(self, *overrides: str) -> Iterator[Run]:
        with self.folder() as folder:
            run = Run(folder / "run", *overrides, *self.overrides).start()
            try:
                yield run
            finally:
                run.end()

    def rate(self, *overrides: str) -> float:
        with self.run(*overrides) as run:
            return steps_per_s(finish(run))

    def interleave(self, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Measures each contender in every round, so that a slow spell of the machine falls on all."""
        found: dict[str, list[T]] = {name: [] for name in contenders}
        for _ in range(self.repeats):
            for name, measure in contenders.items():
                found[name].append(measure())
        return found


def finish(run: Run) -> Run:
    if run.wait(7200):
        raise RuntimeError(f"{run.path} failed:\n{run.output[-2000:]}")
    return run


def steps_per_s(run: Run) -> float:
    """Returns the rate from the first checkpoint to the last, so with the cost of every one between."""
    first, *_, last = run.events("checkpoint")
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def answer(*arguments: object) -> Any:
    return json.loads(python("-m", "harness", *arguments))


def python(*arguments: object, environment: dict[str, str] | None = None) -> str:
    """Returns the output of a Python process that can import the harness and these scripts."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | PATHS | (environment or {})
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Returns the spread of the ratios, which are taken round by round."""
    return spread([our / their for our, their in zip(ours, theirs, strict=True)], 2)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
