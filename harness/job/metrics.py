"""The rows that a run reports. They hold no clock time, so a resumed run writes the same ones."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import repeat
from operator import add
from typing import Any

from harness.errors import Refused
from harness.job.board import Board
from harness.storage.folder import RunFolder
from harness.storage.tables import EPISODE_COLUMNS, Table, as_text
from harness.util.trees import State

RECENT_EPISODES = 20
FIRST_COLUMNS = ("step", "return")
MAX_COLUMNS, MAX_NAME_CHARACTERS = 1000, 200


class Metrics:
    def __init__(self, folder: RunFolder) -> None:
        self.reported_step = self.episodes = 0  # The second counts this start's only.
        self.longest_episode = 0
        self.is_muted = False  # for steps that no checkpoint will have
        self._folder = folder
        self._episodes, self._metrics = Table(folder, folder.episodes), Table(folder, folder.metrics)
        self._tables = {folder.episodes.name: self._episodes, folder.metrics.name: self._metrics}
        self._sums: dict[str, list[float]] = {}
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)

    @property
    def recent_return(self) -> float | None:
        return sum(self._recent) / len(self._recent) if self._recent else None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._metrics.columns[1:], *self._sums]))

    def unreported(self, step: int) -> range:
        """The steps up to this one whose row may still be due."""
        return range(self.reported_step + 1, step + 1)

    def begin(self) -> None:
        self._episodes.begin(EPISODE_COLUMNS)
        self._metrics.begin(FIRST_COLUMNS)
        self._board = Board(self._folder)

    def declare(self, names: Iterable[str]) -> None:
        """Gives these their columns now, in this order, whether or not they get a value."""
        if not self.is_muted and (
            new := [
                self._checked(name) for name in dict.fromkeys(names) if name not in self._metrics.columns[1:]
            ]
        ):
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
            total = self._sums.get(name) or self._sums.setdefault(self._checked(name), [0.0, 0])
            total[0] += number
            total[1] += 1

    def add_each(self, name: str, numbers: Sequence[float]) -> None:
        """As `add` of one after the other."""
        total = self._sums.get(name) or self._sums.setdefault(self._checked(name), [0.0, 0])
        total[:] = reduce(add, numbers, total[0]), total[1] + len(numbers)

    def write_row(self, step: int) -> None:
        """Each metric's mean since the last row. A cell is empty where there was no value."""
        self.declare(self._sums)
        means = {name: f"{total / count:.6g}" for name, (total, count) in self._sums.items()}
        if not self.is_muted:
            self._metrics.add((step, *(means.get(name, "") for name in self._metrics.columns[1:])))
            self._board.add(step, {name: float(mean) for name, mean in means.items()})
        self._sums, self.reported_step = {}, step

    def flush(self) -> None:
        for table in self._tables.values():
            table.flush()
        self._board.flush()

    def close(self, step: int) -> None:
        if self._sums:
            self.write_row(step)
        self._board.flush()
        for table in self._tables.values():
            table.mend()

    def save(self) -> State:
        self._board.flush()
        tables = {name: table.save() for name, table in self._tables.items()}
        own = {"sums": self._sums, "recent": list(self._recent), "reported_step": self.reported_step}
        own["longest_episode"] = self.longest_episode
        return {"tables": tables, "results": own, "recent_return": self.recent_return}

    def load(self, state: State, lost: Collection[str] = ()) -> None:
        for name, table in self._tables.items():
            if name in lost:
                table.set_aside()
                table.begin(EPISODE_COLUMNS if table is self._episodes else FIRST_COLUMNS)
            else:
                table.load(state["tables"][name])
        self._sums, self.reported_step = state["results"]["sums"], state["results"]["reported_step"]
        self.longest_episode = state["results"].get("longest_episode", 0)
        self._recent = deque(state["results"]["recent"], maxlen=RECENT_EPISODES)
        self._board = Board(self._folder)

    def _checked(self, name: str) -> str:
        if problem := name_problem(name):
            raise Refused(f"{name!r:.80} cannot be logged: {problem}.")
        if len(self._sums) + len(self._metrics.columns) > MAX_COLUMNS < len({*self.names, name}):
            raise Refused(f"{name} cannot be logged: metrics.csv may have {MAX_COLUMNS:,} names.")
        return name


def name_problem(name: object) -> str | None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_CHARACTERS):
        return f"a name is one line of text, of at most {MAX_NAME_CHARACTERS} characters"
    if as_text(name) != name:
        return "a spreadsheet would take that name for a formula"
    return "that is the first column's name" if name == "step" else None


def _number(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (RuntimeError, TypeError, ValueError):
        raise Refused(f"{name} cannot be logged: it is {value!r:.80}, and not one number.") from None
