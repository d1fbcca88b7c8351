"""Ctrl-C, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 all mean the same: checkpoint and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.host.slurm import allocation

WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
FROM_SCHEDULERS = [*WARNINGS, signal.SIGTERM]


class Stops:
    """The signals that have come."""

    def __init__(self) -> None:
        self.numbers: list[int] = []

    @property
    def is_from_a_terminal(self) -> bool:
        return any(number not in FROM_SCHEDULERS for number in self.numbers)

    @property
    def hint(self) -> str:
        return " A second Ctrl-C stops at once." if signal.SIGINT in self.numbers else ""

    @property
    def is_urgent(self) -> bool:
        """Says whether a person has asked twice. A scheduler repeats itself, and leaves time to save."""
        if len(self.numbers) < 2:
            return False
        patient = FROM_SCHEDULERS if allocation.current() else WARNINGS
        requests = [number for number in self.numbers if number not in patient]
        return len(requests) > 1


class Interrupted(KeyboardInterrupt):
    """A signal came from elsewhere than a terminal, before there was anything to save."""


def interrupt(number: int) -> None:
    if number in FROM_SCHEDULERS:
        raise Interrupted
    raise KeyboardInterrupt


@contextmanager
def on_stop_signals(action: Callable[[int], None]) -> Iterator[None]:
    """Calls `action` with the number of each stop signal that comes in the block.

    A SIGHUP that `nohup` ignores stays ignored. Off the main thread, this does nothing.
    """
    numbers = [signal.SIGINT, signal.SIGTERM, *WARNINGS]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, lambda number, _: action(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
