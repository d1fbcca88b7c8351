"""Keeps a dead trainer's container or process group for the next trainer, if a spare waits in it."""

from typing import Self

from harness.host.supervise.worker import Worker


class Standby:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def keep(self, worker: Worker) -> None:
        """Ends it, unless it has a spare."""
        if worker.has_spare:
            self._worker = worker
        else:
            worker.end()

    def take(self, cap_bytes: int) -> Worker | None:
        if self._worker and self._worker.cap_bytes != cap_bytes:
            self.end()
        worker, self._worker = self._worker, None
        return worker

    def end(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None
