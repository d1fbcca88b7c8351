"""Times the harness and its peers on the same cores, with all their processes and threads held there."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import psutil

from benchmarks.bench import PATHS, Bench, finish
from benchmarks.peers.turns import Turn
from harness.config.compose import compose
from harness.host.runtimes.base import worker_environment
from harness.worker import portable

LOOK_S = 1.0
READ_S = 0.02  # between two looks for new processes, and two readings of their CPU time
# Some machines set these, and OpenBLAS then leaves the CPU's widest instructions unused.
HOLD_BLAS_BACK = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def time_run(bench: Bench, cores: int, *overrides: str) -> Turn:
    """Times a run from its first checkpoint to its last. The CPU time of all its processes counts."""
    used: dict[psutil.Process, float] = {}
    readings = []
    looked_at = 0.0
    with bench.run(*overrides) as run:
        while run.alive:
            if time.monotonic() - looked_at >= LOOK_S:
                looked_at = time.monotonic()
                for process in {psutil.Process(run.supervisor.pid), *run.workers()}:
                    _pin(process, cores)  # A container inherits nothing from us.
                    used.setdefault(process, 0.0)
            for process in used:
                with suppress(psutil.Error):
                    used[process] = max(used[process], sum(process.cpu_times()[:2]))
            readings.append((time.time(), sum(used.values())))
            time.sleep(READ_S if cores == 1 else LOOK_S)  # With two, this process takes from theirs.
        first, *_, last = finish(run).events("checkpoint")
    start, end = np.interp([first["time"], last["time"]], *np.transpose(readings))
    return Turn(last["step"] - first["step"], last["time"] - first["time"], end - start)


@contextmanager
def peer(name: str, cores: int, *overrides: str) -> Iterator[Callable[[], Turn]]:
    """Gives a function that times one turn. Between turns the peer waits, so that it starts only once.

    A peer gets the allocator settings that save a trainer time. Our own loop gets all a trainer's variables.
    """
    command = ["taskset", "--cpu-list", ",".join(map(str, _last(cores))), sys.executable]
    command += ["-m", "benchmarks.peers", name, *overrides]
    environment = os.environ | PATHS | worker_environment(cores)
    if name == "unguarded":
        environment |= portable.variables(compose(list(overrides)).is_portable)
    else:
        del environment["GLIBC_TUNABLES"]  # It saves memory, and costs time.
        for variable in HOLD_BLAS_BACK:
            environment.pop(variable, None)
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of a GPU's memory.
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True) as process,
    ):

        def said() -> str:
            log.seek(0)
            return log.read()

        def answer() -> list[str]:
            assert process.stdout
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"{' '.join(command)} failed:\n{said()[-2000:]}")
            return line.split()

        def take_turn() -> Turn:
            print(file=process.stdin, flush=True)
            steps, seconds, cpu_seconds = answer()
            return Turn(int(steps), float(seconds), float(cpu_seconds))

        answer()
        for line in said().splitlines():
            if line.startswith("set-up:"):
                print(f"{name} {line}", file=sys.stderr, flush=True)
        yield take_turn


def _last(cores: int) -> list[int]:
    return sorted(os.sched_getaffinity(0))[-cores:]


def _pin(process: psutil.Process, cores: int) -> None:
    with suppress(psutil.Error):
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, _last(cores))
