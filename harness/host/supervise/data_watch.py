"""Notes the checksums of a run's env.data, and ends the run's exactness if they change under it."""

from collections.abc import Callable

from harness.storage import data_checksums
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from harness.storage.record import Record
from harness.worker.protocol import messages


def check(
    folder: RunFolder, record: Record, report: Callable[[messages.Report], None], say: Callable[[str], None]
) -> None:
    """Compares the data with its noted checksums, before each trainer starts and when the run is done."""
    folders = record.config["env"]["data"]
    now = data_checksums.of_folders(folders)
    changes = data_checksums.changes(folders, record.provenance.data, now)
    record.provenance.data = now
    for words in data_checksums.describe(changes):
        if record.checkpoint_step or Checkpoints(folder).steps():
            report(messages.Inexact(step=record.checkpoint_step, reason=words))
        else:
            say(words)
