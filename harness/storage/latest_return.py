"""The one return that stands for a run, wherever runs are listed."""

from typing import TypedDict

from harness.storage import score_columns, tables
from harness.storage.folder import RunFolder
from harness.storage.record import Record
from harness.storage.scoring import cut_words
from harness.util.units import show_return


class OfflineScore(TypedDict):
    """An offline run plays no training episode, so its latest evaluation stands for its return."""

    step: int
    mean_return: float
    cut_at: int | None


def offline_score(folder: RunFolder, run: Record) -> OfflineScore | None:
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


def value(recent_return: float | None, score: OfflineScore | None) -> float | None:
    """Returns the offline score if there is one, and otherwise the return of recent training episodes."""
    return score["mean_return"] if score else recent_return


def shown(recent_return: float | None, score: OfflineScore | None) -> str:
    """Returns that value as text, which says if it is an evaluation's. It is empty if there is none."""
    number = value(recent_return, score)
    if number is None:
        return ""
    if not score:
        return show_return(number)
    cut = f", {cut_words(score['cut_at'])}" if score["cut_at"] else ""
    return f"{show_return(number)} (evaluation at step {score['step']:,}{cut})"
