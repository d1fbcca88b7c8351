"""The rows that a run reports. They hold no clock time, so a resumed run writes the same ones."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import repeat
from operator import add
from typing import Any

from harness.errors import Corrupt, Refused
from harness.job.board import Board
from harness.job.parts import Part
from harness.storage import tables
from harness.storage.folder import RunFolder
from harness.storage.tables import (
    EPISODE_COLUMNS,
    MAX_COLUMNS,
    MAX_NAME_CHARACTERS,
    RECENT_EPISODES,
    Table,
    as_text,
)
from harness.util.trees import State

FIRST_COLUMNS = ("step", "return")


class Metrics(Part):
    """Writes metrics.csv, episodes.csv and TensorBoard's file. `inexact` is told if a table was lost."""

    def __init__(self, folder: RunFolder, inexact: Callable[[str], None]) -> None:
        self.reported_step = 0  # up to which no row is due any more
        self.episodes = 0  # of this start only
        self.longest_episode = 0
        self.is_muted = False  # for steps that no checkpoint will have
        self._folder = folder
        self._inexact = inexact
        self._episodes = Table(folder, folder.episodes)
        self._metrics = Table(folder, folder.metrics)
        self._tables = {folder.episodes.name: self._episodes, folder.metrics.name: self._metrics}
        self._lost_tables: list[str] = []
        self._sums: dict[str, list[float]] = {}  # each name's total and count since the last row
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)

    @property
    def recent_return(self) -> float | None:
        if not self._recent:
            return None
        return sum(self._recent) / len(self._recent)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._metrics.columns[1:], *self._sums]))

    def unreported(self, step: int) -> range:
        """Returns the steps up to this one whose row may still be due."""
        return range(self.reported_step + 1, step + 1)

    def declare(self, names: Iterable[str]) -> None:
        """Gives these their columns now, in this order, whether or not they get a value."""
        if self.is_muted:
            return
        known = self._metrics.columns[1:]
        new = [self._checked(name) for name in dict.fromkeys(names) if name not in known]
        if new:
            self._metrics.widen(new)

    def add_episodes(self, step: int, returns: Sequence[float], lengths: Sequence[int]) -> None:
        if not self.is_muted:
            self._episodes.add_rows(zip(repeat(step), returns, lengths))
        self._recent.extend(returns)
        self.episodes += len(returns)
        self.longest_episode = max(self.longest_episode, max(lengths, default=0))
        self.add_each("return", returns)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            number = value if type(value) is float else _number(name, value)
            sums = self._sums.get(name) or self._begin_sums(name)
            sums[0] += number
            sums[1] += 1

    def add_each(self, name: str, numbers: Sequence[float]) -> None:
        """Adds several values of one metric. Unlike `sum`, it rounds as `add` of one after the other does."""
        sums = self._sums.get(name) or self._begin_sums(name)
        sums[0] = reduce(add, numbers, sums[0])
        sums[1] += len(numbers)

    def write_row(self, step: int) -> None:
        """Writes each metric's mean since the last row. A cell is empty where there was no value."""
        self.declare(self._sums)
        means = {name: f"{total / count:.6g}" for name, (total, count) in self._sums.items()}
        if not self.is_muted:
            cells = [means.get(name, "") for name in self._metrics.columns[1:]]
            self._metrics.add((step, *cells))
            self._board.add(step, {name: float(mean) for name, mean in means.items()})
        self._sums = {}
        self.reported_step = step

    def flush(self) -> None:
        for table in self._tables.values():
            table.flush()
        self._board.flush()

    def close(self, step: int) -> None:
        if self._sums:
            self.write_row(step)
        self._board.flush()
        for table in self._tables.values():
            table.repair()

    def check(self, state: State, forgiving: bool) -> None:
        self._lost_tables = tables.lost(self._folder, state["tables"])
        if self._lost_tables and not forgiving:
            raise Corrupt(f"{self._lost_tables[0]} and its copy are both damaged")

    def rewind(self, state: State) -> None:
        for name, table in self._tables.items():
            if name in self._lost_tables:
                table.set_aside()
                self._begin_table(table)
            else:
                table.load(state["tables"][name])

    def start(self, state: State) -> None:
        if state:
            results = state["results"]
            self._sums = results["sums"]
            self._recent.extend(results["recent"])
            self.reported_step = results["reported_step"]
            self.longest_episode = results["longest_episode"]
        else:
            for table in self._tables.values():
                self._begin_table(table)
        self._board = Board(self._folder)
        for name in self._lost_tables:
            self._inexact(
                f"{name} and its copy were both damaged, so it lacks its rows up to step {state['step']:,}."
            )

    def save(self) -> State:
        self._board.flush()
        return {
            "tables": {name: table.save() for name, table in self._tables.items()},
            "results": {
                "sums": self._sums,
                "recent": list(self._recent),
                "reported_step": self.reported_step,
                "longest_episode": self.longest_episode,
            },
            "recent_return": self.recent_return,
        }

    def _begin_table(self, table: Table) -> None:
        table.begin(EPISODE_COLUMNS if table is self._episodes else FIRST_COLUMNS)

    def _begin_sums(self, name: str) -> list[float]:
        return self._sums.setdefault(self._checked(name), [0.0, 0])

    def _checked(self, name: str) -> str:
        problem = name_problem(name)
        if problem:
            raise Refused(f"{name!r:.80} cannot be logged: {problem}.")
        may_be_full = len(self._sums) + len(self._metrics.columns) > MAX_COLUMNS  # which is quick to tell
        if may_be_full and len({*self.names, name}) > MAX_COLUMNS:
            raise Refused(f"{name} cannot be logged: metrics.csv may have {MAX_COLUMNS:,} names.")
        return name


def name_problem(name: object) -> str | None:
    """Returns why this cannot be a column's name, or None if it can."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_CHARACTERS):
        return f"a name is one line of text, of at most {MAX_NAME_CHARACTERS} characters"
    if as_text(name) != name:
        return "a spreadsheet would take that name for a formula"
    if name == "step":
        return "that is the first column's name"
    return None


def _number(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (RuntimeError, TypeError, ValueError):
        raise Refused(f"{name} cannot be logged: it is {value!r:.80}, and not one number.") from None
