"""Real faults for a live run. Each returns whether it landed, and leaves a supervisor to carry on."""

import mmap
import os
import random
import re
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from driver import Run, fill, is_gone, until
from harness.worker.protocol.heartbeat import Phase

BLOCK_BYTES = 4096
# What a process has mapped if it runs a simulator's own code: EnergyPlus, an FMU, SUMO or ViZDoom's engine.
SIMULATOR_CODE = re.compile(r"/libenergyplusapi|/binaries/[\w-]*linux|/_libsumo|/vizdoom/vizdoom$", re.M)
UNHARMED_STEPS = 100  # A run that goes on for so long had no use for the process that was struck.

Fault = Callable[[Run, random.Random], bool]


def is_training(run: Run) -> bool:
    """Says whether a trainer has restored, and has its sidecar if it needs one."""
    with suppress(psutil.Error, OSError, IndexError):
        job = run.job("trainer")
        if job and _phase(_heartbeat(job)) != Phase.STARTING:
            needs_sidecar = run.record.get("config", {}).get("env", {}).get("sidecar")
            return not needs_sidecar or bool(run.job("sim"))
    return False


def step_of(job: psutil.Process) -> int:
    return struct.unpack_from("q", _heartbeat(job))[0]


def step_now(run: Run) -> int:
    """Returns the trainer's step, or 0 while there is none."""
    job = run.job("trainer")
    with suppress(psutil.Error, OSError, IndexError):
        return step_of(job) if job else 0
    return 0


def let_train(run: Run, steps: int) -> None:
    """Waits until the trainer has taken so many more steps, or the run has ended."""
    wanted = step_now(run) + steps
    run.until(lambda: step_now(run) >= wanted)


def kill(role: str, run: Run, rng: random.Random) -> bool:
    """Kills the work alone, or its keeper, which in Docker is the whole container."""
    job = run.job(role)
    if not job:
        return False
    return _seen(run, "crash", lambda: (job if rng.random() < 0.5 else psutil.Process(job.ppid())).kill())


def kill_supervisor(run: Run, rng: random.Random) -> bool:
    workers = run.workers()
    run.supervisor.kill()
    if run.wait() != -signal.SIGKILL:
        return False
    at_once = rng.random() < 0.5
    if at_once:
        run.resume()
    until(lambda: all(map(is_gone, workers)), 90)  # Nothing trains on unwatched.
    if not at_once:
        run.resume()
    return True


def hang_sidecar(run: Run, rng: random.Random) -> bool:
    job = run.job("sim")
    return job is not None and _seen(run, "hang", job.suspend)


def strike_simulator(how: Callable[[psutil.Process], None], run: Run, rng: random.Random) -> bool:
    """Kills or freezes one of the run's processes that run the simulator's own code.

    It has landed once the run has met the failure. An evaluation only logs one, and plays its episode again.
    """
    programs = run.until(lambda: _simulators(run))
    if not programs:
        return False

    def failures() -> int:
        return len(run.events("crash", "hang")) + (run.path / "run.log").read_bytes().count(b"Traceback")

    before = failures()
    try:
        how(rng.choice(programs))
    except psutil.NoSuchProcess:
        return False
    unharmed_step = step_now(run) + UNHARMED_STEPS
    run.until(lambda: failures() > before or step_now(run) > unharmed_step)
    return failures() > before


def out_of_memory(run: Run, rng: random.Random) -> bool:
    """Has the env of hog.py take memory until it is killed.

    Only hog.py catches this signal, so a worker that catches it has made its env. A virtual machine can take
    seconds to hand out a GiB. The hog is then ended as hung, and has not landed.
    """
    job = _at_work(run.job("sim" if run.record["config"]["env"]["sidecar"] else "trainer"))
    hog = run.until(lambda: _hog_under(job)) if job else None
    if hog is None:
        return False
    return _seen(run, "oom", lambda: hog.send_signal(signal.SIGRTMIN), unless="hang")


def kill_in_save(run: Run, rng: random.Random) -> bool:
    if not run.until(lambda: run.record.get("checkpoint_step")):
        return False
    job = run.job("trainer")
    if not job or not _freeze_in_storage(run, job, rng):
        return False
    return _seen(run, "crash", job.kill)


def kill_in_restore(run: Run, rng: random.Random) -> bool:
    """Kills the trainer, and then its successor while that reads a checkpoint.

    The spare goes first, since it would have restored before it could be caught.
    """
    if not run.until(lambda: run.record.get("checkpoint_step")):
        return False
    while True:
        job = run.job("trainer")
        if not job or not _seen(run, "crash", partial(_kill_with_children, job)):
            return False
        resumes = len(run.events("resume"))
        successor = run.until(lambda: run.job("trainer"), every_s=0.2)
        if not successor:
            return False
        if _freeze_in_storage(run, successor, rng) and len(run.events("resume")) == resumes:
            return _seen(run, "crash", successor.kill)
        with suppress(psutil.Error):
            (_at_work(successor) or successor).resume()


def damage(how: Callable[[Path, random.Random], None], run: Run, rng: random.Random) -> bool:
    """Damages a stored file, and kills the trainer so that the next one has to read it."""
    job = _at_work(run.job("trainer"))
    if not job:
        return False
    job.suspend()
    until(lambda: is_gone(job) or job.status() == psutil.STATUS_STOPPED)
    newest = max((run.path / "ckpt").iterdir(), key=lambda path: int(path.name), default=run.path / "ckpt")
    others = [path for name in ("episodes.*", "metrics.*", "trail") for path in run.path.rglob(name)]
    groups = [newest.glob("*"), run.path.glob("replay/*"), run.path.glob("replay/*"), iter(others)]
    files = [[path for path in sorted(group) if path.stat().st_size] for group in groups]
    chosen_group = rng.choice([group for group in files if group])
    how(rng.choice(chosen_group), rng)
    return _seen(run, "crash", job.kill)


def flip_bit(path: Path, rng: random.Random) -> None:
    with path.open("r+b") as file:
        offset = rng.randrange(path.stat().st_size)
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << rng.randrange(8)]), offset)


def cut_short(path: Path, rng: random.Random) -> None:
    os.truncate(path, rng.randrange(path.stat().st_size))


def zero_block(path: Path, rng: random.Random) -> None:
    size = path.stat().st_size
    offset = rng.randrange(0, size, BLOCK_BYTES)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(min(BLOCK_BYTES, size - offset)), offset)


def full_disk(run: Run, rng: random.Random) -> bool:
    """Fills the run's disk until the run stops, and resumes it. That must be a small disk of its own."""
    ballast = run.path.parent / "ballast"
    fill(ballast)
    code = run.wait()
    ballast.unlink()
    if code == 0:
        return False
    if (code, run.record["state"]) != (1, "stopped") or "No space left" not in str(run.record["message"]):
        raise AssertionError(f"A full disk ended the run with exit code {code}: {run.record['message']}")
    run.resume()
    return True


def _seen(run: Run, kind: str, strike: Callable[[], None], unless: str = "") -> bool:
    """Strikes, and says whether the supervisor wrote the fault down as this kind, and not as `unless`."""
    before = len(run.events(kind, unless))
    try:
        strike()
    except psutil.NoSuchProcess:
        return False
    written = run.until(lambda: run.events(kind, unless)[before:], 120)
    return bool(written and written[0]["kind"] == kind)


def _kill_with_children(job: psutil.Process) -> None:
    job.suspend()
    children = job.children()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    until(lambda: all(map(is_gone, children)), every_s=0.01)
    job.kill()


def _at_work(job: psutil.Process | None) -> psutil.Process | None:
    """Returns the process that trains: for a script, the child of its trainer."""
    with suppress(psutil.Error):
        if job and "script" in job.cmdline():
            return next(iter(job.children()), None)
        return job
    return None


def _hog_under(job: psutil.Process) -> psutil.Process | None:
    """Returns the job if it has made an env of hog.py, or else a child that holds an isolated one."""
    with suppress(psutil.Error):
        return next((each for each in [job, *job.children()] if _catches(each, signal.SIGRTMIN)), None)
    return None


def _simulators(run: Run) -> list[psutil.Process]:
    """Returns the run's processes with a simulator's code, but for those whose children run it for them."""
    found = list(filter(_runs_simulator, run.workers()))
    with suppress(psutil.Error):
        parents = {process.ppid() for process in found}
        return [process for process in found if process.pid not in parents]
    return []


def _runs_simulator(process: psutil.Process) -> bool:
    with suppress(OSError):
        return bool(SIMULATOR_CODE.search(Path(f"/proc/{process.pid}/maps").read_text()))
    return False


def _heartbeat(job: psutil.Process) -> mmap.mmap:
    with Path(f"/proc/{job.pid}/root{job.cmdline()[-1]}/pulse").open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _phase(heartbeat: mmap.mmap) -> int:
    return struct.unpack_from("3q", heartbeat)[2]


def _catches(process: psutil.Process, number: int) -> bool:
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return bool(int(status.partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1)
    return True  # It is gone, which the caller finds out.


def _freeze_in_storage(run: Run, job: psutil.Process, rng: random.Random) -> bool:
    """Suspends a trainer at a random moment of a save or a restore, as its own heartbeat shows them."""
    with suppress(psutil.Error, OSError):
        heartbeat = _heartbeat(job)

        def storing() -> bool:
            return _phase(heartbeat) == Phase.SAVING

        while run.alive and not is_gone(job):
            for _ in range(200):
                time.sleep(0.0005)
                writer = _at_work(job) if storing() else None
                if writer:
                    time.sleep(rng.uniform(0, 0.004))
                    writer.suspend()
                    while writer.status() != psutil.STATUS_STOPPED and not is_gone(writer):
                        time.sleep(0.001)
                    if storing():
                        return True
                    writer.resume()
    return False


FAULTS: dict[str, Fault] = {
    "kill trainer": partial(kill, "trainer"),
    "kill sidecar": partial(kill, "sim"),
    "kill supervisor": kill_supervisor,
    "hang sidecar": hang_sidecar,
    "kill simulator": partial(strike_simulator, psutil.Process.kill),
    "hang simulator": partial(strike_simulator, psutil.Process.suspend),
    "out of memory": out_of_memory,
    "kill in save": kill_in_save,
    "kill in restore": kill_in_restore,
    "flip a bit": partial(damage, flip_bit),
    "cut a file": partial(damage, cut_short),
    "zero a block": partial(damage, zero_block),
    "delete a file": partial(damage, lambda path, _: path.unlink()),
    "full disk": full_disk,
}
