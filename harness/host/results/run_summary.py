"""One run as a report sees it. It takes no lock and writes nothing, so the run may be live."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from harness.config import secret_settings
from harness.host.results import leaks
from harness.host.runs.status import status
from harness.storage import latest_return, memory_log, record, tables
from harness.storage.folder import RunFolder
from harness.storage.journal import read_events
from harness.storage.record import Record

CAUSES = {
    "oom": "out of memory",
    "cuda_oom": "out of GPU memory",
    "crash": "crash",
    "hang": "hang",
    "corrupt": "damaged data",
}
ENDINGS = {"stopped": "a stop", "failed": "a failure", "done": "its end"}


@dataclass(frozen=True)
class Restart:
    time: float
    step: int
    cause: str
    detail: str


@dataclass(frozen=True)
class RunSummary:
    name: str
    folder: RunFolder
    record: Record
    state: str
    restarts: list[Restart]
    leaks: list[leaks.Leak]
    swept: dict[str, str] = field(default_factory=dict)  # its values of the keys that its sweep varies
    # The seeds of jobs that are like this one but for their seed, and have no run, as when the probe failed.
    absent_seeds: frozenset[str] = frozenset()

    @cached_property
    def extreme_returns(self) -> list[float]:
        """Returns the lowest and the highest return of its training episodes, or nothing if it has none."""
        extremes: list[float] = []
        for row in tables.numbers(self.folder, self.folder.episodes):
            if math.isfinite(row.get("return", math.nan)):
                known = [*extremes, row["return"]]
                extremes = [min(known), max(known)]
        return extremes

    @cached_property
    def offline_score(self) -> latest_return.OfflineScore | None:
        return latest_return.offline_score(self.folder, self.record)

    @staticmethod
    def read(name: str, folder: RunFolder, swept: dict[str, str]) -> "RunSummary":
        stored = record.read(folder)
        run = stored.without_secrets()
        hider = secret_settings.hider(stored.config)
        restarts = _restarts(list(read_events(folder)))
        restarts = [replace(restart, detail=hider.hide(restart.detail)) for restart in restarts]
        bytes_each = run.plan["footprint"]["heap_bytes_each"]
        found = leaks.find(memory_log.read(folder), bytes_each, run.plan["replay_capacity"])
        return RunSummary(
            name, folder, run, status(folder)["state"], restarts, found, hider.hide_in_tree(swept)
        )


def _restarts(events: list[dict[str, Any]]) -> list[Restart]:
    """Returns each failure of a process, and each later start that no failure led to."""
    found = []
    reason = "its supervisor died"
    for event in events:
        kind = event["kind"]
        if "role" in event:
            process = "simulator" if event["role"] == "sim" else event["role"]
            cause = f"{process}: {CAUSES.get(kind, kind)}"
            found.append(Restart(event["time"], event["step"], cause, event["detail"]))
            if event["role"] == "trainer":
                reason = ""
        elif kind in ENDINGS:
            reason = ENDINGS[kind]
        elif kind in ("start", "resume"):
            if kind == "resume" and reason:
                found.append(Restart(event["time"], event["step"], f"resumed after {reason}", ""))
            reason = "its supervisor died"
    return found
