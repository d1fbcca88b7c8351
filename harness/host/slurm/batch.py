"""What a Slurm job of ours runs: `python -m harness.host.slurm.batch RUN`, or `SWEEP NUMBER...` for an array.

Its first start and every later one are alike.
"""

import os
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from harness.errors import HarnessError, Refused
from harness.host.claims import claims
from harness.host.runs import lifecycle
from harness.host.slurm import submissions
from harness.host.supervise import signals
from harness.host.supervise.deadline import Deadline, requeued_if_interrupted
from harness.host.supervise.progress import Silent
from harness.host.supervise.supervisor import Ending
from harness.host.sweep import lifecycle as sweep_lifecycle
from harness.host.sweep import trials
from harness.storage import locks, record, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.journal import Journal

# NFS keeps a dead node's locks for a lease, which is 90 s by default.
LAST_OWNER_WAIT_S = 600.0


class Job(Silent):
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._owner = folder, submissions.owner_of(folder)
        self._deadline = Deadline()
        self._trial: trials.LoneTrial | None = None

    def say(self, text: str) -> None:
        with suppress(OSError):
            print(f"{datetime.now():%F %T} {self._folder.name}: {text}", flush=True)

    def run(self) -> int:
        with requeued_if_interrupted(self.say):
            try:
                ending = self._train()
            except HarnessError as error:
                ending = Ending("failed", str(error))
                self._note_refusal(ending)
        with signals.on_stop_signals(lambda _: None):
            is_pruned = bool(self._trial and self._trial.pruned_at and ending.state == "stopped")
            self.say("It is pruned." if is_pruned else f"It is {ending.state}. {ending.message or ''}")
            may_go_on = ending.may_go_on and not (is_pruned or self._is_told_to_stop())
            if not (may_go_on and self._deadline.go_on(self._folder, ending.has_progressed, self.say)):
                self._leave(ending)
        return int(ending.state == "failed")

    def _train(self) -> Ending:
        with submissions.held(self._folder):
            self.say(f"Starting on {os.environ.get('SLURMD_NODENAME')}.")
        self._wait_for_last_owner()
        if self._is_told_to_stop():
            return Ending("stopped")
        if isinstance(self._owner, SweepFolder) and sweeps.read(self._owner).kind == "search":
            self._trial = trials.LoneTrial(self._owner, int(self._folder.name))
            if not self._folder.exists():
                trials.lay_out(self._owner, self._folder, self._trial.values, self._no_room, self.say)
        turn = claims.Turn(record.read(self._folder).plan["memory_bytes"], self._no_room)
        with lifecycle.reopen(self._folder, [], self, turn=turn, is_here=True) as run:
            if not run:
                return Ending("done")
            if trial := self._trial:
                trial.starts_at(run.record.checkpoint_step)

            def should_stop() -> bool:
                return self._is_told_to_stop() or bool(trial and trial.is_pruned(run.record.steps))

            return run.train(self, should_stop, deadline=self._deadline)

    def _is_told_to_stop(self) -> bool:
        return self._folder.stop_request.exists() or self._owner.stop_request.exists()

    def _no_room(self, reason: str) -> None:
        raise Refused(f"The node has less free than Slurm promised. {reason}")

    def _wait_for_last_owner(self) -> None:
        give_up = time.monotonic() + LAST_OWNER_WAIT_S
        while (locks.is_owned(self._folder) or locks.is_written(self._folder)) and time.monotonic() < give_up:
            if self._is_told_to_stop():
                return
            time.sleep(1)

    def _note_refusal(self, ending: Ending) -> None:
        """Or `status` could not tell why the job ended."""
        with suppress(HarnessError), locks.own(self._folder):
            run = record.read(self._folder)
            run.state, run.message = ending.state, ending.message
            Journal(self._folder, run).close()

    def _leave(self, ending: Ending) -> None:
        """The last of a sweep's jobs writes its table."""
        with submissions.held(self._folder):
            submissions.forget(self._folder)
            if not isinstance(sweep := self._owner, SweepFolder):
                return
            if self._trial and (verdict := self._trial.verdict(ending.state, ending.message)):
                sweeps.enter(sweep, [verdict])
            elif ending.state == "failed" and not self._trial:
                own = [entry for entry in sweeps.entries(sweep) if sweep.job(entry.number) == self._folder]
                sweeps.enter(sweep, [entry.judged("failed", ending.message) for entry in own])
            if not submissions.has_notes(sweep):
                sweep_lifecycle.close_unowned(sweep)


def main(path: str, *numbers: str) -> int:
    index = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
    folder = SweepFolder(Path(path)).job(int(numbers[index])) if numbers else RunFolder(Path(path))
    try:
        with signals.on_stop_signals(signals.interrupt):
            return Job(folder).run()
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
