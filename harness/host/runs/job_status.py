"""Where each of a sweep's jobs stands, as its table shows it."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from harness.errors import HarnessError
from harness.storage import locks, record, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Entry
from harness.storage.tables import as_csv
from harness.util import durable

STATES = ("done", "pruned", "failed", "running", "stopped", "queued", "waiting")
COLUMNS = (
    "job",
    "overrides",
    "state",
    "steps",
    "return",
    "score",
    "peak_bytes",
    "restarts",
    "exact",
    "cause",
)


@dataclass(frozen=True)
class JobStatus:
    job: str  # its folder's name
    overrides: list[str]
    state: str
    steps: int = 0
    total_steps: int = 0
    recent_return: float | None = None
    score: float | None = None  # of a search's trial
    peak_bytes: int = 0
    restarts: int = 0  # of its trainer and its simulators
    exact: bool | None = None
    cause: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.state in ("done", "pruned")


def of_job(folder: SweepFolder, entry: Entry, *, trust: bool = False) -> JobStatus:
    """With `trust`, a job that says it is running is not asked for proof, which takes a moment."""
    job = folder.job(entry.number)
    found = JobStatus(
        job.name, entry.overrides, entry.verdict or "waiting", score=entry.score, cause=entry.cause
    )
    if not job.exists():
        return found
    try:
        run = record.read(job)
    except HarnessError as error:
        return replace(found, state="failed", cause=str(error))
    state: str = run.state if run.starts else "waiting"
    cause = run.message if run.starts else None
    with suppress(OSError):
        if state == "running" and not trust and not locks.is_owned(job):
            state = "stopped"
        if state != "running" and trust:
            state, cause = "waiting", job.waiting.read_text("utf-8")
    # A job may have been resumed by itself since its verdict. Only its search changes that of a trial.
    is_overruled = state == "running" or (state == "done" and not entry.point)
    if entry.verdict and not is_overruled:
        state, cause = entry.verdict, entry.cause
    return replace(
        found,
        state=state,
        steps=run.steps,
        total_steps=run.config["train"]["steps"] if run.counts_steps else 0,
        recent_return=run.recent_return,
        peak_bytes=run.peak_bytes,
        restarts=run.restarts + run.sim_restarts,
        exact=run.exact,
        cause=cause,
    )


def of_sweep(folder: SweepFolder) -> list[JobStatus]:
    return [of_job(folder, entry) for entry in sweeps.entries(folder)]


class Follower:
    """A live sweep's jobs. Only files that have changed are read again."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._index_size, self._entries = -1, list[Entry]()
        self._known: dict[int, tuple[object, JobStatus]] = {}

    def jobs(self) -> list[JobStatus]:
        if self._folder.index.exists() and (size := self._folder.index.stat().st_size) != self._index_size:
            self._index_size, self._entries = size, sweeps.entries(self._folder)
        for entry in self._entries:
            job, changed = self._folder.job(entry.number), [0, 0]
            with suppress(OSError):
                changed = [path.stat().st_mtime_ns for path in (job.path, job.spare)]
            if self._known.get(entry.number, (None,))[0] != (changed, entry):
                self._known[entry.number] = (changed, entry), of_job(self._folder, entry, trust=True)
        return [job for _, job in self._known.values()]


def tally(jobs: Iterable[JobStatus]) -> str:
    counts = Counter(job.state for job in jobs)
    return ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]) or "no jobs yet"


def shared_overrides(jobs: list[JobStatus]) -> list[str]:
    """Those that every job has, if there are several jobs to tell apart."""
    counts = Counter(override for job in jobs for override in set(job.overrides))
    return [each for each in jobs[0].overrides if counts[each] == len(jobs)] if jobs[1:] else []


def swept(each_jobs_overrides: Sequence[list[str]]) -> list[dict[str, str]]:
    """For each job, its value of each key that the jobs differ in."""
    given = [
        {key.lstrip("+"): _unquoted(value) for key, _, value in (line.partition("=") for line in overrides)}
        for overrides in each_jobs_overrides
    ]
    keys = [key for key in dict.fromkeys(chain(*given)) if len({each.get(key) for each in given}) > 1]
    return [{key: each.get(key, "") for key in keys} for each in given]


def write_table(folder: SweepFolder, jobs: Sequence[JobStatus]) -> None:
    rows = []
    for each, values in zip(jobs, swept([job.overrides for job in jobs]), strict=True):
        cells = (each.job, shlex.join(each.overrides), each.state, each.steps, each.recent_return, each.score)
        rows.append(
            dict(zip(COLUMNS, (*cells, each.peak_bytes, each.restarts, each.exact, each.cause), strict=True))
            | values
        )
    durable.replace(folder.table, as_csv(list(rows[0]) if rows else COLUMNS, rows))


def _unquoted(value: str) -> str:
    return value[1:-1] if value[1:] and value[0] == value[-1] in "'\"" else value
