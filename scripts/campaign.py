"""Strikes runs with real faults at random moments, and checks that each ends as an unbroken run does.

The seed fixes the faults, their order and their delays. Where each lands also depends on the machine.
It needs Linux, and root for the small disks that it fills.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from bootstrap import ROOT
from driver import Run, small_disk
from faults import FAULTS, is_training

COMMON = ["agent.learning_starts=200", "train.log_every_steps=250", "train.retries=50", "env.timeout_s=3"]
COMMON += ["budget.memory=1200MiB", f"env.code={ROOT / 'scripts' / 'campaign_envs'}"]
WORKLOADS = {
    "cartpole": ["env=cartpole", "env.id=hog:CartPole-v1", "train.steps=6000", "replay.capacity=1500"],
    "carla_stub": [
        *("env=carla_stub", "env.id=hog:CarlaStub-v0", "env.kwargs.size=40", "env.kwargs.noise=0.02"),
        *("train.steps=3000", "replay.capacity=600", "agent.batch_size=16"),
    ],
}
MAX_DELAY_S = 0.8
DISK_BYTES = 256 * 2**20


@dataclass
class Tally:
    landed: Counter[str] = field(default_factory=Counter)
    runs: int = 0
    from_start: int = 0
    wrong: list[str] = field(default_factory=list)


def campaign(folder: Path, overrides: list[str], deck: list[str], rng: random.Random) -> Tally:
    """Starts run after run, until every fault of the deck has landed on one."""
    folder.mkdir(parents=True)
    unbroken, tally = Run(folder / "unbroken", *overrides).start(), Tally()
    if unbroken.wait() != 0:
        raise RuntimeError(f"The unbroken run failed:\n{unbroken.output}")
    disk = small_disk(folder / "disk", DISK_BYTES) if "full disk" in deck else nullcontext(folder)
    with disk as root:
        while deck and not tally.wrong:
            tally.runs += 1
            run = Run(
                root / f"run{tally.runs}", *overrides, f"checkpoint.every_steps={rng.randint(150, 500)}"
            )
            run.output_file = folder / f"run{tally.runs}.out"
            try:
                _strike_until_done(run.start(), deck, rng, tally)
            finally:
                run.end()
            if run.result != unbroken.result or not run.record["exact"]:
                kept = shutil.copytree(run.path, folder / "wrong")
                tally.wrong.append(f"{kept} does not match {unbroken.path}")
            shutil.rmtree(run.path)
    return tally


def _strike_until_done(run: Run, deck: list[str], rng: random.Random, tally: Tally) -> None:
    while True:
        if len(deck) > 0 and run.until(lambda: is_training(run), every_s=0.1):
            time.sleep(rng.uniform(0, MAX_DELAY_S))
            if FAULTS[deck[-1]](run, rng):
                tally.landed[deck.pop()] += 1
        elif run.wait() == 0:
            return
        elif "--from-start" in str(run.record.get("message")):
            tally.from_start += 1
            run.resume("--from-start")
        else:
            raise RuntimeError(f"The run ended with exit code {run.wait()}:\n{run.output[-3000:]}")


def deal(count: int, names: list[str], rng: random.Random) -> list[str]:
    """Every kind equally often, in a random order."""
    deck = list(itertools.islice(itertools.cycle(rng.sample(names, len(names))), count))
    rng.shuffle(deck)
    return deck


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runtimes", nargs="+", default=["docker", "local"], choices=["docker", "local"])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--kinds", nargs="+", default=list(FAULTS), choices=list(FAULTS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--root", type=Path, default=ROOT / "runs", help="a folder on a disk")
    parser.add_argument("--forget", action="store_true", help="leave state out of CartPole's checkpoints")
    options = parser.parse_args()
    options.root.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="campaign-", dir=options.root.resolve()))
    cases = list(itertools.product(options.runtimes, options.workloads))

    def run_case(case: tuple[str, str]) -> Tally:
        runtime, workload = case
        rng = random.Random(f"{options.seed} {runtime} {workload}")
        overrides = [*WORKLOADS[workload], *COMMON, f"runtime={runtime}", f"seed={options.seed}"]
        overrides += ["env.id=forgetful:CartPole-v1"] if options.forget and workload == "cartpole" else []
        names = [name for name in options.kinds if workload != "cartpole" or "sidecar" not in name]
        deck = deal(-(-options.faults // len(cases)), names, rng)
        tally = campaign(folder / f"{runtime}-{workload}", overrides, deck, rng)
        print(f"{runtime} {workload}: {tally.landed.total()} faults in {tally.runs} runs")
        return tally

    with ThreadPoolExecutor(options.jobs) as pool:
        tallies = list(pool.map(run_case, cases))
    landed = sum((tally.landed for tally in tallies), Counter[str]())
    for name in options.kinds:
        print(f"  {name:<16} {landed[name]}")
    print(f"Resumes with --from-start: {sum(tally.from_start for tally in tallies)}")
    if wrong := [line for tally in tallies for line in tally.wrong]:
        print("FAILED:", *wrong, sep="\n  ")
        return 1
    print(f"PASSED: {landed.total()} faults, and all {sum(tally.runs for tally in tallies)} runs match.")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
