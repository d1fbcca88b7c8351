"""A process's descendants, including those whose parents have died."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
# A scheduler may send its signal to every process of a job.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Keeps the stop signals from processes that start in the block. This one keeps its handlers."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        release_stop_signals()


def release_stop_signals() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def living(keep_pid: int = 0) -> list[psutil.Process]:
    """Returns the living descendants, and reaps dead orphans. `keep_pid` is left for its owner to reap."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                found.append(process)
            elif process.ppid() == os.getpid() and process.pid != keep_pid:
                process.wait(0)
    return found


def kill_all(keep_pid: int = 0, spare_pid: int = 0) -> None:
    """Kills every descendant but the spare. `keep_pid` is killed too, and left for its owner to reap."""
    for _ in range(100):  # Again and again, since one may fork while another is killed.
        processes = [each for each in living(keep_pid) if each.pid != spare_pid]
        if not processes:
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs([process for process in processes if process.pid != keep_pid], timeout=0.05)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "killed from outside"
    if -code in list(signal.Signals):
        return f"signal {signal.Signals(-code).name}"
    return f"exit code {code}"
