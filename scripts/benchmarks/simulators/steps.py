"""Times a step through the env pool of a real run, beside the same step of the bare simulator."""

import importlib
import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, finish, python, ratio, row, spread
from bootstrap import ROOT
from driver import Run

SIMULATORS = ("energyplus", "fmu", "sumo", "vizdoom")
# A step through the harness may cost this much more, or that much where it is more.
ALLOWED_SHARE = 0.1
ALLOWED_US = 100
# The bare simulator runs outside any container, so ours does too. The turns follow a token of training.
RUN = ["agent=ppo", "train.steps=8", "eval.every_steps=0", "runtime=local", "train.timeout_s=600"]
RUN += ["budget.memory=4GiB", f"env.code={ROOT / 'scripts' / 'benchmark_envs'}"]
BARE = "import sys, benchmarks.simulators.{} as module; print(module.bare_steps(int(sys.argv[1])))"


def steps(bench: Bench, *names: str) -> None:
    row("simulator", "µs a step, bare", "through the pool", "ratio", "µs more", "µs allowed", "")
    for name in names or SIMULATORS:
        bare, ours = _measure(bench, name)
        more = [our - their for our, their in zip(ours, bare, strict=True)]
        allowed = max(ALLOWED_US, ALLOWED_SHARE * statistics.median(bare))
        verdict = "within" if statistics.median(more) <= allowed else "MISSED"
        row(name, spread(bare), spread(ours), ratio(ours, bare), spread(more), f"{allowed:,.0f}", verdict)


def _measure(bench: Bench, name: str) -> tuple[list[float], list[float]]:
    """Returns the µs for a step in each turn: the bare simulator's, and ours."""
    simulator = importlib.import_module(f"benchmarks.simulators.{name}")
    count = simulator.TURN_STEPS
    actions = [np.asarray(simulator.action(step)).tolist() for step in range(count)]
    with bench.folder() as folder:
        (folder / "actions.json").write_text(json.dumps(actions))
        timer = (
            f"callbacks=[{{_target_: timed_turns.TimedTurns, folder: '{folder}', turns: {bench.repeats}}}]"
        )
        with bench.run(*RUN, *simulator.OVERRIDES, timer) as run:
            _wait_for(run, folder / "ready")
            bare_s = []
            ours_s = []
            for turn in range(bench.repeats):
                bare_s.append(float(python("-c", BARE.format(name), count).split()[-1]))
                (folder / f"{turn}.asked").touch()
                ours_s.append(float(_wait_for(run, folder / f"{turn}.seconds")))
            finish(run)
    return [1e6 * each / count for each in bare_s], [1e6 * each / count for each in ours_s]


def _wait_for(run: Run, path: Path) -> str:
    """Returns the text of a file, once the run has written it."""
    run.until(lambda: path.exists() and path.read_text(), timeout_s=900)
    if not path.exists():
        raise RuntimeError(f"{run.path} ended early:\n{run.output[-2000:]}")
    return path.read_text()
