"""One live view on a terminal, plain lines when piped. A closed pipe or terminal never harms a run."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from harness.supervise.progress import Progress
from harness.units import show_bytes

REFRESH_S, PLAIN_LINE_S = 0.5, 10.0
RATE_WINDOW_S = 20.0
PIPED_WIDTH = 200


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        width = None if stream.isatty() else PIPED_WIDTH
        self._console = _Console(file=stream, markup=False, emoji=False, highlight=False, width=width)
        self._live: Live | None = None
        self._marks: deque[tuple[float, int]] = deque()
        self._due = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_live_view()

    def say(self, text: str) -> None:
        with self._surviving():
            self._console.print(text, soft_wrap=True)

    def print(self, renderable: RenderableType) -> None:
        with self._surviving():
            self._console.print(renderable, crop=False)

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        rate = self._rate(progress, now)
        if now < self._due:
            return
        with self._surviving():
            if self._console.is_terminal and not self._console.is_dumb_terminal:
                self._live = self._live or Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
                self._live.update(_view(progress, rate), refresh=True)
                self._due = now + REFRESH_S
            elif rate:
                memory = (
                    f"{each.name} {_of_cap(each.used_bytes, each.cap_bytes)}" for each in progress.memory
                )
                self.say(" | ".join([_position(progress, rate), _learning(progress, rate), *memory]))
                self._due = now + PLAIN_LINE_S

    def end_live_view(self) -> None:
        if self._live:
            with self._surviving():
                self._live.stop()
            self._live = None

    def _rate(self, progress: Progress, now: float) -> float | None:
        if not progress.training:
            self._marks.clear()
            return None
        self._marks.append((now, progress.step))
        while now - self._marks[0][0] > RATE_WINDOW_S:
            self._marks.popleft()
        then, step_then = self._marks[0]
        return (progress.step - step_then) / (now - then) if now - then >= 1 else None

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def _view(progress: Progress, rate: float | None) -> Table:
    view = Table.grid(padding=(0, 2))
    view.add_row("progress", ProgressBar(progress.total_steps, progress.step, 24), _position(progress, rate))
    for gauge in progress.memory:
        bar = ProgressBar(gauge.cap_bytes, gauge.used_bytes, 24, complete_style="cyan")
        view.add_row(gauge.name, bar, _of_cap(gauge.used_bytes, gauge.cap_bytes))
    outer = Table.grid()
    outer.add_row(view)
    outer.add_row(_learning(progress, rate))
    return outer


def _position(progress: Progress, rate: float | None) -> str:
    text = f"step {progress.step:,} of {progress.total_steps:,}"
    if rate:
        seconds = min(
            max(0, progress.total_steps - progress.step) / rate, timedelta(days=9999).total_seconds()
        )
        return f"{text}, {timedelta(seconds=round(seconds))} left"
    return text if progress.training else f"{text}, starting"


def _learning(progress: Progress, rate: float | None) -> str:
    recent = "-" if progress.recent_return is None else f"{progress.recent_return:,.1f}"
    restarts = f"restarts {progress.restarts}"
    restarts += f", of the simulator {progress.sim_restarts}" if progress.sim_restarts else ""
    return f"return {recent} | {rate or 0:,.0f} steps/s | {restarts}"


def _of_cap(used_bytes: int, cap_bytes: int) -> str:
    return f"{show_bytes(used_bytes)} of {show_bytes(cap_bytes)}"
