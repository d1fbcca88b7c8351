"""One job of a sweep, on whichever machine Ray has put it."""

import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from harness.errors import HarnessError, Refused
from harness.host.supervise.progress import SILENT
from harness.host.sweep import runner
from harness.host.sweep.trials import Trial
from harness.storage import locks
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Entry
from harness.util import assets

POLL_S = 0.2


class Halted(Exception):
    """A stop was asked for before the job had started."""


class RayJob:
    """Runs a sweep's job in a thread, so that Ray's own handling of signals stays as it is."""

    def __init__(self, order: dict[str, str], number: int, trial_entry: Entry | None = None) -> None:
        """Starts the job. `trial_entry` is its line in the index, if it is a search's trial."""
        self.outcome: dict[str, str | None] = {"state": "stopped", "cause": None}
        self.trial: Trial | None = None
        self._sweep = SweepFolder(Path(order["sweep"]))
        self._folder = self._sweep.job(number)
        self._source_digest = order["source"]
        self._trial_entry = trial_entry
        self._halt = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def ends_within(self, wait_s: float | None) -> bool:
        self._thread.join(wait_s)
        return not self._thread.is_alive()

    def halt(self) -> None:
        """Stops the job, and returns once the run has checkpointed and its containers are gone."""
        self._halt.set()
        self._thread.join()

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
            self._folder.waiting.unlink()

    def _train(self) -> None:
        if self._is_told_to_stop():
            return
        self._check_node()
        self._take_over()
        if self._trial_entry:
            self.trial = Trial(self._sweep, self._trial_entry)
        ending = runner.train(
            self._folder,
            SILENT,
            is_told_to_stop=self._is_told_to_stop,
            wait_for_room=self._wait_for_room,
            trial=self.trial,
        )
        self.outcome = {"state": ending.state, "cause": ending.message}

    def _check_node(self) -> None:
        if not self._sweep.exists():
            raise Refused(
                f"A node cannot see {self._sweep.path}. Put run.root on storage that all nodes share."
            )
        if not locks.is_written(self._sweep):  # The dispatcher holds that lock.
            raise Refused(
                f"A node does not see the sweep's file lock in {self._sweep.path}, so a run there could "
                "get two writers. Use storage that shares locks, such as NFS 4 without local_lock."
            )
        if assets.source_digest() != self._source_digest:
            raise Refused("A node has another version of the harness. Install the same on all.")

    def _take_over(self) -> None:
        """Asks any earlier start to stop, and waits. A node that Ray has given up on may still be at work."""
        while runner.is_held(self._folder):
            if self._is_told_to_stop():
                raise Halted
            self._folder.stop_request.touch()
            self._note_waiting("Its last supervisor or trainer still holds its folder.")
            time.sleep(POLL_S)

    def _wait_for_room(self, reason: str) -> None:
        if self._is_told_to_stop() or self._folder.stop_request.exists():
            raise Halted
        self._note_waiting(reason)

    def _note_waiting(self, reason: str) -> None:
        with suppress(OSError):
            if not self._folder.waiting.exists():
                self._folder.waiting.write_text(reason, "utf-8")

    def _is_told_to_stop(self) -> bool:
        return self._halt.is_set() or self._sweep.stop_request.exists()


def run_job(order: dict[str, str], number: int) -> dict[str, str | None]:
    """Runs a multirun's job as a Ray task, and returns its state and the cause of that."""
    job = RayJob(order, number)
    job.ends_within(None)
    return job.outcome
