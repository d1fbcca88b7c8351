"""One job of a sweep, on whichever machine Ray has put it. Its first start and any later are alike."""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness.errors import HarnessError, Refused
from harness.host.claims import claims
from harness.host.runs import lifecycle
from harness.host.supervise.progress import Progress, Silent
from harness.storage import locks, record
from harness.storage.folder import SweepFolder
from harness.util import assets

POLL_S = 0.2


class Halted(Exception):
    """A stop was asked for before the job had started."""


class Job(Silent):
    """It runs in a thread, so that Ray's own handling of signals stays as it is."""

    def __init__(
        self, order: dict[str, str], number: int, prepare: Callable[["Job"], None] | None = None
    ) -> None:
        """`prepare` makes the job's folder, if it has none."""
        self.sweep = SweepFolder(Path(order["sweep"]))
        self.folder = self.sweep.job(number)
        self.step = 0
        self.outcome: dict[str, str | None] = {"state": "stopped", "cause": None}
        self._source, self._prepare = order["source"], prepare
        self._halt = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def ends_within(self, wait_s: float | None) -> bool:
        self._thread.join(wait_s)
        return not self._thread.is_alive()

    def halt(self) -> None:
        """Returns once the run has checkpointed and its containers are gone."""
        self._halt.set()
        self._thread.join()

    def show(self, progress: Progress) -> None:
        self.step = progress.step

    def wait(self, reason: str) -> None:
        if self._should_stop() or self.folder.stop_request.exists():
            raise Halted
        self._note(reason)

    def _note(self, reason: str) -> None:
        with suppress(OSError):
            if not self.folder.waiting.exists():
                self.folder.waiting.write_text(reason, "utf-8")

    def _should_stop(self) -> bool:
        return self._halt.is_set() or self.sweep.stop_request.exists()

    def _run(self) -> None:
        try:
            self._train()
        except Halted:
            pass
        except HarnessError as error:
            self.outcome = {"state": "failed", "cause": str(error)}
        except Exception as error:
            traceback.print_exc()
            self.outcome = {"state": "failed", "cause": f"Its supervisor failed: {error!r:.600}"}
        with suppress(OSError):
            self.folder.waiting.unlink()

    def _train(self) -> None:
        if self._should_stop():
            return
        self._check_node()
        self._take_over()
        if self._prepare and not self.folder.exists():
            self._prepare(self)
        turn = claims.Turn(record.read(self.folder).plan["memory_bytes"], self.wait)
        with lifecycle.reopen(self.folder, [], self, turn=turn, is_here=True) as run:
            self.folder.waiting.unlink(missing_ok=True)
            ending = run.train(self, self._should_stop) if run else None
        self.outcome = {
            "state": ending.state if ending else "done",
            "cause": ending.message if ending else None,
        }

    def _check_node(self) -> None:
        if not self.sweep.exists():
            raise Refused(
                f"A node cannot see {self.sweep.path}. Put run.root on storage that all nodes share."
            )
        if not locks.is_written(self.sweep):  # The dispatcher holds that lock.
            raise Refused(
                f"A node does not see the sweep's file lock in {self.sweep.path}, so a run there could "
                "get two writers. Use storage that shares locks, such as NFS 4 without local_lock."
            )
        if assets.source_digest() != self._source:
            raise Refused("A node has another version of the harness. Install the same on all.")

    def _take_over(self) -> None:
        """A node that Ray has given up on may still be at work. It is asked to stop, and never overruled."""
        while locks.is_owned(self.folder) or locks.is_written(self.folder):
            if self._should_stop():
                raise Halted
            self.folder.stop_request.touch()
            self._note("Its last supervisor or trainer still holds its folder.")
            time.sleep(POLL_S)


def run_job(order: dict[str, str], number: int) -> dict[str, str | None]:
    (job := Job(order, number)).ends_within(None)
    return job.outcome
