"""The rows that a run reports. They hold no clock time, so a resumed run writes the same ones."""

from collections import deque
from collections.abc import Sequence

from harness.runs.folder import RunFolder
from harness.runs.tables import EPISODE_COLUMNS, Table
from harness.train.board import Board
from harness.train.episodes import Episode
from harness.trees import State

RECENT_EPISODES = 20


class Results:
    def __init__(self, folder: RunFolder, metrics: Sequence[str]) -> None:
        self.reported_step = 0
        self._folder = folder
        self._names = ("return", *metrics)
        self._episodes, self._metrics = Table(folder, folder.episodes), Table(folder, folder.metrics)
        self._tables = {folder.episodes.name: self._episodes, folder.metrics.name: self._metrics}
        self._sums: dict[str, list[float]] = {}
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)

    @property
    def recent_return(self) -> float | None:
        return sum(self._recent) / len(self._recent) if self._recent else None

    def begin(self) -> None:
        self._episodes.begin(EPISODE_COLUMNS)
        self._metrics.begin(("step", *self._names))
        self._board = Board(self._folder)

    def add_episode(self, step: int, episode: Episode) -> None:
        self._episodes.add((step, episode.total_reward, episode.length))
        self._recent.append(episode.total_reward)
        self.add_metrics({"return": episode.total_reward})

    def add_metrics(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            total = self._sums.setdefault(name, [0.0, 0])
            total[0] += value
            total[1] += 1

    def write_metrics(self, step: int) -> None:
        """One row, with each metric's mean since the last. A cell is empty where there was no value."""
        means = {name: f"{total / count:.6g}" for name, (total, count) in self._sums.items()}
        self._metrics.add((step, *(means.get(name, "") for name in self._names)))
        self._board.add(step, {name: float(mean) for name, mean in means.items() if name in self._names})
        self._sums = {}

    def flush(self) -> None:
        for table in self._tables.values():
            table.flush()
        self._board.flush()

    def mend(self) -> None:
        for table in self._tables.values():
            table.mend()

    def save(self) -> State:
        self._board.flush()
        tables = {name: table.save() for name, table in self._tables.items()}
        own = {"sums": self._sums, "recent": list(self._recent), "reported_step": self.reported_step}
        return {"tables": tables, "results": own, "recent_return": self.recent_return}

    def load(self, state: State) -> None:
        for name, table in self._tables.items():
            table.load(state["tables"][name])
        self._sums, self.reported_step = state["results"]["sums"], state["results"]["reported_step"]
        self._recent = deque(state["results"]["recent"], maxlen=RECENT_EPISODES)
        self._board = Board(self._folder)
