"""Trains one job, whether Ray, Tune or Slurm has started it. Its first start and any later one are alike."""

from collections.abc import Callable

from harness.host.claims import claims
from harness.host.runs import lifecycle
from harness.host.supervise.deadline import Deadline
from harness.host.supervise.progress import Watcher
from harness.host.supervise.supervisor import Ending
from harness.host.sweep.trials import Trial
from harness.storage import locks, record
from harness.storage.folder import RunFolder


def train(
    folder: RunFolder,
    watcher: Watcher,
    *,
    is_told_to_stop: Callable[[], bool],
    wait_for_room: claims.Wait,
    trial: Trial | None = None,
    deadline: Deadline | None = None,
) -> Ending:
    """Supervises the run on this machine until it is done, fails, is pruned or has to stop.

    A search's `trial` gets its folder here, if it has none yet. Any other job already has one.
    """
    if trial and not folder.exists():
        trial.lay_out(wait_for_room, watcher.say)
    turn = claims.Turn(record.read(folder).plan["memory_bytes"], wait_for_room)
    with lifecycle.reopen(folder, [], watcher, turn=turn, is_here=True) as run:
        folder.waiting.unlink(missing_ok=True)
        if not run:
            return Ending("done")
        if trial:
            trial.starts_at(run.record.checkpoint_step)

        def should_stop() -> bool:
            if is_told_to_stop():
                return True
            return trial is not None and trial.is_pruned(run.record.steps)

        return run.train(watcher, should_stop, deadline=deadline)


def is_held(folder: RunFolder) -> bool:
    """Says whether a supervisor or a trainer of an earlier start still holds one of the run's locks."""
    return locks.is_owned(folder) or locks.is_written(folder)
