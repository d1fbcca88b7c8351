"""When a command must stop, for train.time_limit or its Slurm job's end, and how that job then goes on."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from harness.errors import HarnessError, Refused
from harness.host.slurm import allocation, submissions
from harness.host.supervise.signals import Interrupted, on_stop_signals
from harness.storage.folder import Folder
from harness.util.units import show_duration

# A run begins to stop this long before its job ends.
MARGIN_SHARE = 0.1
LEAST_MARGIN_S = 15.0
MOST_MARGIN_S = 660.0
MOST_IDLE_JOBS = 3

Say = Callable[[str], None]


class Deadline:
    """Tells a command when its time is up. Its clock starts when it is made."""

    def __init__(self) -> None:
        self.limit_s: float | None = None  # set once the config is known
        self.reason: str | None = None  # once it has passed
        self._began = time.monotonic()
        self._job = allocation.current()
        self._margin_s: float | None = None
        self._job_due = 0.0 if self._job else math.inf

    def has_passed(self) -> bool:
        if self.limit_s and time.monotonic() - self._began >= self.limit_s:
            self.reason = self.reason or f"It reached train.time_limit, {show_duration(self.limit_s)}."
        # Slurm is asked at the start and again at the end, since the limit may have been raised.
        if not self.reason and self._job and time.monotonic() >= self._job_due:
            left_s = self._job.seconds_left()
            if left_s is None:
                left_s = math.inf
            self._margin_s = self._margin_s or min(max(MARGIN_SHARE * left_s, LEAST_MARGIN_S), MOST_MARGIN_S)
            self._job_due = time.monotonic() + left_s - self._margin_s
            if left_s <= self._margin_s + 1:
                self.reason = f"Slurm job {self._job.id} is near its time limit."
        return bool(self.reason)

    def note_job(self, folder: Folder) -> None:
        """Notes a user's own batch job, so that `status` and `stop` find it while it is requeued."""
        if not self._job:
            return
        with suppress(HarnessError):
            name = self._job.batch_name()
            if name:
                submissions.note(folder, self._job.id, name)

    def go_on(self, folder: Folder, has_progressed: bool, say: Say) -> bool:
        """Requeues the Slurm job after a stop that no person asked for, and says whether it did."""
        if not self._job:
            return False
        with suppress(OSError):
            if has_progressed:
                folder.idle_jobs.unlink(missing_ok=True)
            elif self.reason:
                with folder.idle_jobs.open("ab") as tally:
                    tally.write(b".")
                if folder.idle_jobs.stat().st_size >= MOST_IDLE_JOBS:
                    folder.idle_jobs.unlink()
                    say(f"{MOST_IDLE_JOBS} jobs in a row ran out of time with no progress. Give it longer.")
                    return False
        return requeue(say)


def requeue(say: Say) -> bool:
    """Asks Slurm to end this process and run the job's script again, and says whether it will."""
    try:
        job = allocation.current()
        if not job:
            return False
        if job.is_requeued():
            say(f"Slurm has requeued job {job.id}.")
            return True
        if not job.may_be_requeued():
            return False
        say(f"Requeueing Slurm job {job.id}.")
        with on_stop_signals(lambda _: None):  # Slurm's own may come before its answer.
            job.requeue()
    except Refused as refusal:
        say(f"The job could not be requeued. {refusal}")
        return False
    return True


@contextmanager
def requeued_if_interrupted(say: Say, *, is_repeatable: bool = True) -> Iterator[None]:
    """Requeues the Slurm job if a signal comes in the block, where a command still plans."""
    try:
        yield
    except Interrupted:
        if is_repeatable:
            requeue(say)
        raise
