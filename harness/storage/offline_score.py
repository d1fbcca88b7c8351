"""What stands for the return of an offline run, which plays no training episode."""

from typing import TypedDict

from harness.storage import score_columns, tables
from harness.storage.folder import RunFolder
from harness.storage.record import Record


class OfflineScore(TypedDict):
    step: int
    mean_return: float
    cut_at: int | None


def latest(folder: RunFolder, run: Record) -> OfflineScore | None:
    """Returns the last score in metrics.csv, or None if there is none or the run is not offline."""
    if not run.config["train"].get("offline"):
        return None
    found = None
    for row in tables.numbers(folder, folder.metrics):
        for column, value in row.items():
            cut_at = score_columns.cut_at(column)
            if cut_at or column in (score_columns.WHOLE, score_columns.WHOLE_IN_AN_OLD_RUN):
                found = OfflineScore(step=int(row["step"]), mean_return=value, cut_at=cut_at)
    return found
