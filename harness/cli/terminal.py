"""One live view on a terminal, plain lines when piped. A closed pipe or terminal never harms a run."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from harness.cli import tables
from harness.cli.pace import Pace
from harness.host.supervise.progress import Progress
from harness.storage import job_status
from harness.storage.job_status import JobStatus
from harness.util.units import show_bytes, show_return

REFRESH_S = 0.5
PLAIN_LINE_S = 10.0
PIPED_WIDTH = 200
LINES_BESIDE_JOBS = 5


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        width = None if stream.isatty() else PIPED_WIDTH
        self._console = _Console(file=stream, markup=False, emoji=False, highlight=False, width=width)
        self._live: Live | None = None
        self._pace = Pace()
        self._due = 0.0
        self._was_waiting = False
        self._states: dict[str, str] = {}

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
            if self._can_redraw:
                self._redraw(_view(progress, rate))
                self._due = now + REFRESH_S
            elif rate or (progress.training and not progress.total_steps):
                memory = (
                    f"{each.name} {_of_cap(each.used_bytes, each.cap_bytes)}" for each in progress.memory
                )
                self.say(" | ".join([_position(progress, rate), _learning(progress, rate), *memory]))
                self._due = now + PLAIN_LINE_S

    def show_jobs(self, jobs: list[JobStatus]) -> None:
        shared = job_status.shared_overrides(jobs)
        self._say_changes(jobs, shared)
        reasons = [job.cause for job in jobs if job.state == "waiting" and job.cause]
        summary = " ".join([f"{job_status.tally(jobs).capitalize()}.", *reasons[:1]])
        if bool(reasons) != self._was_waiting:
            self._was_waiting = bool(reasons)
            self._due = 0.0
        now = time.monotonic()
        with self._surviving():
            if self._can_redraw:
                rows = tables.job_rows(self._those_that_fit(jobs), shared, fold=False)
                self._redraw(Group(rows, summary))
            elif now >= self._due:
                running = [job for job in jobs if job.state == "running"]
                positions = map(_job_position, running)
                self.say(" | ".join([summary, *positions]))
                self._due = now + PLAIN_LINE_S

    def end_live_view(self) -> None:
        if self._live:
            with self._surviving():
                self._live.stop()
            self._live = None

    def _say_changes(self, jobs: list[JobStatus], shared: Collection[str]) -> None:
        """Says which jobs have changed their state. Beside a live view, it says only which have failed."""
        before = self._states
        self._states = {job.job: job.state for job in jobs}
        for job in jobs:
            if job.state in (before.get(job.job, job.state), "waiting"):
                continue
            own = " ".join(each for each in job.overrides if each not in shared)
            if job.state == "failed":
                self.say(f"Job {job.job} failed: {own}. {job.cause}")
            elif not self._can_redraw:
                self.say(f"Job {job.job} {job.state}: {own}")

    def _those_that_fit(self, jobs: list[JobStatus]) -> list[JobStatus]:
        """Returns the jobs that matter most now, as many as the screen holds, in their own order."""
        urgent = sorted(
            jobs, key=lambda job: (job.state != "running", job.state != "failed", job.is_finished)
        )
        lines = max(1, self._console.height - LINES_BESIDE_JOBS)
        shown = {job.job for job in urgent[:lines]}
        return [job for job in jobs if job.job in shown]

    @property
    def _can_redraw(self) -> bool:
        return self._console.is_terminal and not self._console.is_dumb_terminal

    def _redraw(self, view: RenderableType) -> None:
        self._live = self._live or Live(console=self._console, auto_refresh=False, transient=True)
        self._live.start()
        self._live.update(view, refresh=True)

    def _rate(self, progress: Progress, now: float) -> float | None:
        if not progress.training:
            self._pace.forget()
            return None
        return self._pace.rate(now, progress.step)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Sends all further output to nowhere if a write fails."""
        try:
            yield
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def _view(progress: Progress, rate: float | None) -> Table:
    view = Table.grid(padding=(0, 2))
    if progress.total_steps:
        view.add_row(
            "progress", ProgressBar(progress.total_steps, progress.step, 24), _position(progress, rate)
        )
    for gauge in progress.memory:
        bar = ProgressBar(gauge.cap_bytes, gauge.used_bytes, 24, complete_style="cyan")
        view.add_row(gauge.name, bar, _of_cap(gauge.used_bytes, gauge.cap_bytes))
    outer = Table.grid()
    outer.add_row(view)
    outer.add_row(_learning(progress, rate))
    return outer


def _job_position(job: JobStatus) -> str:
    text = f"{job.job} at {job.steps:,}"
    return f"{text} of {job.total_steps:,}" if job.total_steps else text


def _position(progress: Progress, rate: float | None) -> str:
    if not progress.total_steps:
        return f"the script is at step {progress.step:,}" if progress.step else "the script is running"
    text = f"step {progress.step:,} of {progress.total_steps:,}"
    if rate:
        steps_left = max(0, progress.total_steps - progress.step)
        seconds = min(steps_left / rate, timedelta(days=9999).total_seconds())
        return f"{text}, {timedelta(seconds=round(seconds))} left"
    return text if progress.training else f"{text}, starting"


def _learning(progress: Progress, rate: float | None) -> str:
    restarts = f"restarts {progress.restarts}"
    if progress.sim_restarts:
        restarts += f", of the simulator {progress.sim_restarts}"
    if not (progress.total_steps or progress.step):
        return restarts
    recent = "-" if progress.recent_return is None else show_return(progress.recent_return)
    return f"return {recent} | {rate or 0:,.0f} steps/s | {restarts}"


def _of_cap(used_bytes: int, cap_bytes: int) -> str:
    return f"{show_bytes(used_bytes)} of {show_bytes(cap_bytes)}"
