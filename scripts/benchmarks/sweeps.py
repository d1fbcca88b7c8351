"""What a sweep holds while it runs, and what its launcher costs for each job."""

import time

from benchmarks.bench import LOADS, Bench, finish, row
from driver import Sweep, caps_bytes
from harness.util.units import GIB, show_bytes
from harness.worker.keeper.memory import read_processes

FAULTY = [*LOADS, "env.id=faulty:Faulty-v0", "train.steps=2500", "budget.memory=1GiB", "budget.cpus=0.66"]
SWEEP_BYTES = 4 * GIB
TINY = ["env=cartpole", "train.steps=10", "agent.hidden=[8]", "budget.memory=1GiB", "sweep.memory=4GiB"]


def twelve(bench: Bench) -> None:
    """Sweeps three seeds of a sound, a leaking, a crashing and a failing env, with room for three at once."""
    jobs = [
        "seed=0,1,2",
        "env.kwargs.fault=none,leak,crash,bad_value",
        f"sweep.memory={SWEEP_BYTES}",
        "runtime=docker",
    ]
    with bench.folder() as folder:
        sweep = Sweep(folder / "sweep", "-m", *FAULTY, *jobs).start()
        most_caps = 0
        most_together = 0
        while sweep.alive:
            caps = caps_bytes(sweep.containers())
            most_caps = max(most_caps, caps)
            most_together = max(most_together, caps + _own_bytes(sweep))
            time.sleep(0.2)
        print("".join(sweep.output.partition("job  overrides")[1:]))
        print(f"exit code {sweep.wait()}; containers left: {len(sweep.containers())}")
        print(
            f"most caps {show_bytes(most_caps)}, with the sweep's own processes {show_bytes(most_together)}"
        )
        for seed in range(3):
            with bench.run(*FAULTY, "env.kwargs.fault=none", f"seed={seed}", "runtime=docker") as alone:
                same = [sweep.job_run(4 * seed + place).result == finish(alone).result for place in range(3)]
            print(f"seed {seed}: {sum(same)} of 3 good jobs match the run alone")


def launcher(bench: Bench) -> None:
    row(
        "jobs",
        "seconds to plan, for each",
        "seconds to run, for each",
        "the launcher's peak",
        "with Ray's processes",
    )
    with bench.run(*TINY[:-1]) as run:  # So that neither sweep pays for the probe.
        finish(run)
    for jobs in (10, 100):
        with bench.folder() as folder:
            start = time.monotonic()
            planned = 0.0
            alone = 0
            together = 0
            sweep = Sweep(folder / "sweep", "-m", *TINY, f"seed=range({jobs})", *bench.overrides).start()
            while sweep.alive:
                if not planned and sweep.record:
                    planned = time.monotonic()
                alone = max(alone, read_processes(sweep.processes()[:1]).used_bytes)
                together = max(together, _own_bytes(sweep))
                time.sleep(0.5)
            finish(sweep)
            times = (f"{seconds / jobs:.2f}" for seconds in (planned - start, time.monotonic() - planned))
            row(jobs, *times, show_bytes(alone), show_bytes(together))


def _own_bytes(sweep: Sweep) -> int:
    return read_processes(sweep.processes()).used_bytes
