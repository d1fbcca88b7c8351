"""Clears a run's folder for `resume --from-start`, and keeps all that was trained or evaluated."""

import itertools
import shutil
from pathlib import Path

from harness.storage import locks
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from harness.util import durable


def put_aside(folder: RunFolder) -> Path | None:
    """Moves the results into a new folder in spare/, and returns that, if there are any.

    Only the replay is deleted, since the plan has disk for one.
    """
    candidates = (folder.spare / f"old{count}" for count in itertools.count(1))
    old = next(path for path in candidates if not path.exists())
    with locks.write(folder), durable.writing(old):
        results = [path for path in _results(folder) if path.exists()]
        if results:
            old.mkdir()
            for path in _descriptions(folder):
                shutil.copy(path, old)
        for path in results:
            durable.rename(path, old / path.name)
        shutil.rmtree(folder.replay, ignore_errors=True)
        folder.replay.mkdir(exist_ok=True)
        folder.trail.unlink(missing_ok=True)
    return old if results else None


def _results(folder: RunFolder) -> list[Path]:
    """Returns the paths to move, in order.

    The checkpoints come first: without their tables, a resume after a kill would call them damaged.
    """
    tables = [folder.episodes, folder.metrics]
    copies = [folder.spare_of(table) for table in tables]
    return [
        *(checkpoint.path for checkpoint in Checkpoints(folder).all()),
        *tables,
        *copies,
        *(copy.with_suffix(".bad") for copy in copies),
        folder.best,
        folder.snapshots,
        folder.evaluations,
        folder.scalars.with_name(f"{folder.scalars.name}-journal"),
        folder.scalars,
        folder.script_starts,
        folder.work,
        folder.tensorboard,
        folder.recordings,
        folder.videos,
        folder.exports,
        folder.path / "report",
    ]


def _descriptions(folder: RunFolder) -> list[Path]:
    """Returns the files that say what the results are of. The run goes on with them, so they are copied."""
    return [path for path in (folder.record, folder.config, folder.events, folder.code) if path.exists()]
