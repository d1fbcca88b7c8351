"""Writes a script's scalars as metrics.csv and episodes.csv, with one row of metrics for each step.

Later steps are appended. Any other change writes both tables anew, so a reader always finds them in order.
They can be made again at any time, and so have no second copy.
"""

import csv
import math
from collections import defaultdict, deque
from contextlib import ExitStack
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from harness.storage import scalar_names
from harness.storage.folder import RunFolder
from harness.storage.scalar_names import EPISODE_TAGS, RETURN
from harness.storage.scalars import LOWEST_STEP, Scalars
from harness.storage.tables import EPISODE_COLUMNS, RECENT_EPISODES
from harness.util import durable

MOST_EPISODES_AT_A_STEP = 100_000


class _Layout:
    """Where the values of each series go, by the series' numbers."""

    def __init__(self, scalars: Scalars) -> None:
        numbers = scalars.series
        names = scalar_names.columns(numbers)
        self.header = ["step", RETURN, *sorted(set(names.values()) - {RETURN})]
        places = {name: place for place, name in enumerate(self.header)}
        self.places = {numbers[series]: {places[name]} for series, name in names.items()}
        self.returns: set[int] = set()
        self.lengths: set[int] = set()
        tag = scalar_names.return_tag(numbers)
        if tag:
            self.returns = {numbers[series] for series in scalar_names.of_training(numbers, tag)}
        for number in self.returns:
            self.places[number].add(places[RETURN])
        self.has_episodes = tag in EPISODE_TAGS
        if tag in EPISODE_TAGS:
            self.lengths = {numbers[each] for each in scalar_names.of_training(numbers, EPISODE_TAGS[tag])}


class ScalarTables:
    def __init__(self, folder: RunFolder, scalars: Scalars) -> None:
        self.step: int | None = None  # of the last row
        self._folder = folder
        self._scalars = scalars
        self._paths = (folder.metrics, folder.episodes)
        self._written: object = None  # what `_state` was after the last write
        self._recent: deque[float] = deque()
        self._serial = scalars.serial
        self._held_step: int | None = None

    @property
    def recent_return(self) -> float | None:
        """The mean return of the latest episodes, or the latest mean that the script has logged itself."""
        mean = sum(self._recent) / len(self._recent) if self._recent else math.nan
        return mean if math.isfinite(mean) else None

    def update(self) -> bool:
        """Brings both tables up to the stored scalars, and says whether it holds a row back.

        While values come, the newest step waits for the next call, since some of its tags may be missing.
        """
        scalars = self._scalars
        changed_from = scalars.changed_from
        is_as_written = self._written == self._state()
        if not scalars.series or (is_as_written and changed_from is None):
            return False
        self._held_step = None
        last_step = scalars.last_step()
        if scalars.serial != self._serial and last_step != self.step:
            self._held_step = last_step
        self._serial = scalars.serial

        layout = _Layout(scalars)
        self._written = None
        if is_as_written and changed_from is not None and self.step is not None and changed_from > self.step:
            self._write(self._paths, layout, changed_from)
        else:
            self._write_anew(layout)
        scalars.changed_from = self._held_step
        self._written = self._state()
        return self._held_step is not None

    def _state(self) -> object:
        """Returns a value that changes with the series, and when another program saves over a table."""
        sizes = [path.stat().st_size if path.exists() else None for path in self._paths]
        return dict(self._scalars.series), sizes

    def _write_anew(self, layout: _Layout) -> None:
        drafts = tuple(self._folder.spare_of(path).with_suffix(".tmp") for path in self._paths)
        for draft, header in zip(drafts, (layout.header, EPISODE_COLUMNS), strict=True):
            with durable.writing(draft), draft.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(header)
        self._recent = deque(maxlen=RECENT_EPISODES if layout.has_episodes else 1)
        self.step = None
        self._write(drafts, layout, LOWEST_STEP)
        for draft, path in reversed(
            list(zip(drafts, self._paths, strict=True))
        ):  # A search waits for metrics.
            durable.sync_file(draft)
            durable.rename(draft, path)

    def _write(self, paths: tuple[Path, ...], layout: _Layout, from_step: int) -> None:
        """Appends the rows from this step on."""
        with durable.writing(paths[0]), ExitStack() as opened:
            # Each line is written at once, so a row of metrics never comes before its episodes.
            files = [opened.enter_context(path.open("a", 1, "utf-8", newline="")) for path in paths]
            metrics, episodes = (csv.writer(file, lineterminator="\n") for file in files)
            for step, points in groupby(self._scalars.points(from_step), key=itemgetter(0)):
                if step == self._held_step:
                    break
                row = _Row(layout)
                for _, series, value in points:
                    row.add(series, value)
                self._recent.extend(row.returns)
                if layout.has_episodes:
                    episodes.writerows(row.episodes(step))
                metrics.writerow(row.means(step))
                self.step = step


class _Row:
    """The values at one step."""

    def __init__(self, layout: _Layout) -> None:
        self.returns: deque[float] = deque(maxlen=MOST_EPISODES_AT_A_STEP)
        self._lengths: deque[float] = deque(maxlen=MOST_EPISODES_AT_A_STEP)
        self._layout = layout
        self._totals: dict[int, float] = defaultdict(float)
        self._counts: dict[int, int] = defaultdict(int)

    def add(self, series: int, value: float) -> None:
        for place in self._layout.places[series]:
            self._totals[place] += value
            self._counts[place] += 1
        if series in self._layout.returns:
            self.returns.append(value)
        elif series in self._layout.lengths:
            self._lengths.append(value)

    def means(self, step: int) -> list[Any]:
        cells: list[Any] = [step] + [""] * (len(self._layout.header) - 1)
        for place, total in self._totals.items():
            cells[place] = _as_cell(total / self._counts[place])
        return cells

    def episodes(self, step: int) -> list[tuple[int, str, str]]:
        """Returns a row for each episode. It has no length unless each episode of this step has one."""
        lengths = [""] * len(self.returns)
        if len(self._lengths) == len(self.returns):
            lengths = list(map(_as_cell, self._lengths))
        return [(step, _as_cell(total), length) for total, length in zip(self.returns, lengths, strict=True)]


def _as_cell(value: float) -> str:
    return f"{value:.7g}"  # as many digits as TensorBoard's float32 has
