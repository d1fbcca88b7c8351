"""What each of our Slurm jobs runs. Its arguments are `RUN`, or `SWEEP NUMBER...` for an array.

A job may wait in the queue while the harness is upgraded, so these arguments must keep their meaning.
"""

import os
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from harness.errors import HarnessError, Refused
from harness.host.slurm import submissions
from harness.host.supervise import signals
from harness.host.supervise.deadline import Deadline, requeued_if_interrupted
from harness.host.supervise.progress import Silent
from harness.host.supervise.supervisor import Ending
from harness.host.sweep import closing, runner
from harness.host.sweep.trials import Trial
from harness.storage import locks, record, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.journal import Journal
from harness.storage.sweeps import Entry

# NFS keeps a dead node's locks for a lease, which is 90 s by default.
LAST_OWNER_WAIT_S = 600.0


class Batch(Silent):
    """Runs one run, or one job of a sweep, inside a Slurm job. What it says goes to the job's log."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._owner = submissions.owner_of(folder)
        self._deadline = Deadline()
        self._trial: Trial | None = None

    def say(self, text: str) -> None:
        with suppress(OSError):
            print(f"{datetime.now():%F %T} {self._folder.name}: {text}", flush=True)

    def run(self) -> int:
        """Trains, has the Slurm job requeued if the run should go on, and returns the exit code."""
        with requeued_if_interrupted(self.say):
            try:
                ending = self._train()
            except HarnessError as error:
                ending = Ending("failed", str(error))
                self._note_refusal(ending)
        with signals.on_stop_signals(lambda _: None):
            is_requeued = False
            if self._trial and self._trial.pruned_at and ending.state == "stopped":
                self.say("It is pruned.")
            else:
                self.say(f"It is {ending.state}. {ending.message or ''}")
                if ending.may_go_on and not self._is_told_to_stop():
                    is_requeued = self._deadline.go_on(self._folder, ending.has_progressed, self.say)
            if not is_requeued:
                self._leave(ending)
        return 1 if ending.state == "failed" else 0

    def _train(self) -> Ending:
        with submissions.held(self._folder):  # The sender holds that lock until this job's note is written.
            self.say(f"Starting on {os.environ.get('SLURMD_NODENAME')}.")
        self._wait_for_last_owner()
        if self._is_told_to_stop():
            return Ending("stopped")
        if isinstance(self._owner, SweepFolder) and sweeps.read(self._owner).kind == "search":
            self._trial = Trial(self._owner, _trial_entry(self._owner, int(self._folder.name)))
        return runner.train(
            self._folder,
            self,
            is_told_to_stop=self._is_told_to_stop,
            wait_for_room=_refuse_to_wait,
            trial=self._trial,
            deadline=self._deadline,
        )

    def _is_told_to_stop(self) -> bool:
        return self._folder.stop_request.exists() or self._owner.stop_request.exists()

    def _wait_for_last_owner(self) -> None:
        give_up_at = time.monotonic() + LAST_OWNER_WAIT_S
        while runner.is_held(self._folder) and time.monotonic() < give_up_at:
            if self._is_told_to_stop():
                return
            time.sleep(1)

    def _note_refusal(self, ending: Ending) -> None:
        """Writes a refusal into the run's record, so that `status` can tell why the job ended."""
        with suppress(HarnessError), locks.own(self._folder):
            run = record.read(self._folder)
            run.state = ending.state
            run.message = ending.message
            Journal(self._folder, run).close()

    def _leave(self, ending: Ending) -> None:
        """Removes this job's note. A sweep's job also enters its verdict, and the last closes the sweep."""
        with submissions.held(self._folder):
            submissions.forget(self._folder)
            if not isinstance(self._owner, SweepFolder):
                return
            self._enter_verdict(self._owner, ending)
            if not submissions.has_notes(self._owner):
                closing.close_unowned(self._owner)

    def _enter_verdict(self, sweep: SweepFolder, ending: Ending) -> None:
        if self._trial:
            verdict = self._trial.verdict(ending.state, ending.message)
            if verdict:
                sweeps.enter(sweep, [verdict])
        elif ending.state == "failed":
            own = [entry for entry in sweeps.entries(sweep) if sweep.job(entry.number) == self._folder]
            sweeps.enter(sweep, [entry.judged("failed", ending.message) for entry in own])


def _trial_entry(sweep: SweepFolder, number: int) -> Entry:
    """Returns a trial's line in the index. At its first start, the trial chooses its own point."""
    from harness.host.sweep import sampling  # Optuna is slow to import.

    search = sweeps.read(sweep).checked_settings.search
    with submissions.held(sweep):
        known = sweeps.entries(sweep)
        for entry in known:
            if entry.number == number:
                return entry
        entry = sampling.next_entry(search, known, number)
        sweeps.enter(sweep, [entry])
        return entry


def _refuse_to_wait(reason: str) -> None:
    raise Refused(f"The node has less free than Slurm promised. {reason}")


def main(path: str, *numbers: str) -> int:
    if numbers:
        index = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
        folder = SweepFolder(Path(path)).job(int(numbers[index]))
    else:
        folder = RunFolder(Path(path))
    try:
        with signals.on_stop_signals(signals.interrupt):
            return Batch(folder).run()
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
