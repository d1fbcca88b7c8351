"""What the supervisor shows of a live run, and to whom."""

from dataclasses import dataclass
from typing import Protocol

from harness.storage.job_status import JobStatus


@dataclass(frozen=True)
class Gauge:
    name: str
    used_bytes: int
    cap_bytes: int


@dataclass(frozen=True)
class Progress:
    step: int
    total_steps: int  # 0 for a script that has no steps to count
    recent_return: float | None
    memory: list[Gauge]
    restarts: int
    sim_restarts: int
    training: bool  # false while a trainer starts


class Watcher(Protocol):
    def say(self, text: str) -> None: ...

    def show(self, progress: Progress) -> None: ...


class SweepWatcher(Watcher, Protocol):
    def show_jobs(self, jobs: list[JobStatus]) -> None: ...


class Silent:
    def show_jobs(self, jobs: list[JobStatus]) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def show(self, progress: Progress) -> None:
        pass


SILENT = Silent()
