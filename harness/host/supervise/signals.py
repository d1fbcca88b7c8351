"""Ctrl-C, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 all mean the same: checkpoint and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.host.slurm import allocation

WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Stops:
    """The signals that have come."""

    def __init__(self) -> None:
        self.numbers: list[int] = []

    @property
    def is_from_a_terminal(self) -> bool:
        return any(number not in (*WARNINGS, signal.SIGTERM) for number in self.numbers)

    @property
    def hint(self) -> str:
        return " A second Ctrl-C stops at once." * (signal.SIGINT in self.numbers)

    @property
    def is_urgent(self) -> bool:
        """A person's second request means at once. A scheduler repeats itself, and leaves time to save."""
        patient = [*WARNINGS, *[signal.SIGTERM] * bool(self.numbers and allocation.current())]
        return sum(number not in patient for number in self.numbers) > 1


class Interrupted(KeyboardInterrupt):
    """By something else than a terminal, before there was anything to save."""


def interrupt(number: int) -> None:
    raise Interrupted if number in (*WARNINGS, signal.SIGTERM) else KeyboardInterrupt


@contextmanager
def on_stop_signals(action: Callable[[int], None]) -> Iterator[None]:
    """A SIGHUP that `nohup` ignores stays ignored. Off the main thread, this does nothing."""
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
