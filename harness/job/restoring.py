"""Brings a run's replay and tables back to where a checkpoint has them, and says what that cost."""

from collections.abc import Callable

from harness.errors import Corrupt
from harness.job.metrics import Metrics
from harness.replay import opening
from harness.replay.store import Findings, Store
from harness.storage import tables
from harness.storage.folder import RunFolder
from harness.util.trees import State


class Restoring:
    def __init__(
        self, folder: RunFolder, metrics: Metrics, beat: Callable[[], None], *, thorough: bool
    ) -> None:
        self._folder, self._metrics, self._beat, self._thorough = folder, metrics, beat, thorough
        self.store: Store | None = None
        self.findings = Findings([], 0)
        self.lost_tables: list[str] = []

    def load(self, state: State, forgiving: bool) -> None:
        """Unless it is `forgiving`, a loss raises Corrupt: an older checkpoint may be whole."""
        store, found = None, Findings([], 0)
        if (lost_tables := tables.lost(self._folder, state["tables"])) and not forgiving:
            raise Corrupt(f"{lost_tables[0]} and its copy are both damaged")
        if "replay" in state:
            store, found = opening.reopen(
                self._folder.replay, state["replay"], self._beat, thorough=self._thorough
            )
            if found.lost and not forgiving:
                raise Corrupt(", and ".join(found.texts[:2]))
        self._metrics.load(state, lost_tables)
        if store:
            store.cut()
        self.store, self.findings, self.lost_tables = store, found, lost_tables
