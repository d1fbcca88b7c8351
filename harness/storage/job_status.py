"""Where each of a sweep's jobs stands, as its table shows it."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain

from harness.errors import HarnessError
from harness.storage import latest_return, locks, record, sweeps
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
    """One row of a sweep's table."""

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
    evaluation: latest_return.OfflineScore | None = None  # of an offline job, which has no `recent_return`

    @property
    def is_finished(self) -> bool:
        return self.state in ("done", "pruned")


def of_job(folder: SweepFolder, entry: Entry, *, trust: bool = False) -> JobStatus:
    """Returns where one job stands.

    With `trust`, a job that says it is running is not asked for proof, which takes a moment.
    """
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
            cause = job.waiting.read_text("utf-8")  # The file exists only while the job waits.
            state = "waiting"
    # A job may have been resumed by itself since its verdict. Only its search changes that of a trial.
    is_overruled = state == "running" or (state == "done" and not entry.point)
    if entry.verdict and not is_overruled:
        state = entry.verdict
        cause = entry.cause
    return replace(
        found,
        state=state,
        steps=run.steps,
        total_steps=run.config["train"]["steps"] if run.counts_steps else 0,
        recent_return=run.recent_return,
        evaluation=latest_return.offline_score(job, run),
        peak_bytes=run.peak_bytes,
        restarts=run.restarts + run.sim_restarts,
        exact=run.exact,
        cause=cause,
    )


def of_sweep(folder: SweepFolder) -> list[JobStatus]:
    return [of_job(folder, entry) for entry in sweeps.entries(folder)]


class Follower:
    """Follows a live sweep's jobs, and reads again only the files that have changed."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._index_size = -1
        self._entries: list[Entry] = []
        # By each job's number: what its status was read from, and that status.
        self._sources: dict[int, object] = {}
        self._statuses: dict[int, JobStatus] = {}

    def jobs(self) -> list[JobStatus]:
        self._refresh_entries()
        for entry in self._entries:
            source = (self._changed_at(entry), entry)
            if self._sources.get(entry.number) != source:
                self._statuses[entry.number] = of_job(self._folder, entry, trust=True)
                self._sources[entry.number] = source
        return list(self._statuses.values())

    def _refresh_entries(self) -> None:
        if not self._folder.index.exists():
            return
        size = self._folder.index.stat().st_size
        if size != self._index_size:
            self._entries = sweeps.entries(self._folder)
            self._index_size = size

    def _changed_at(self, entry: Entry) -> tuple[int, int]:
        job = self._folder.job(entry.number)
        try:
            return job.path.stat().st_mtime_ns, job.spare.stat().st_mtime_ns
        except OSError:
            return 0, 0


def tally(jobs: Iterable[JobStatus]) -> str:
    """Returns words such as "3 done, 1 failed"."""
    counts = Counter(job.state for job in jobs)
    return ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]) or "no jobs yet"


def shared_overrides(jobs: list[JobStatus]) -> list[str]:
    """Returns the overrides that every job has, if there are several jobs to tell apart."""
    if len(jobs) < 2:
        return []
    counts = Counter(override for job in jobs for override in set(job.overrides))
    return [override for override in jobs[0].overrides if counts[override] == len(jobs)]


def swept(each_jobs_overrides: Sequence[list[str]]) -> list[dict[str, str]]:
    """Returns, for each job, its value of each key that the jobs differ in."""
    given = [_as_mapping(overrides) for overrides in each_jobs_overrides]
    all_keys = dict.fromkeys(chain(*given))
    keys = [key for key in all_keys if len({values.get(key) for values in given}) > 1]
    return [{key: values.get(key, "") for key in keys} for values in given]


def write_table(folder: SweepFolder, jobs: Sequence[JobStatus]) -> None:
    """Writes jobs.csv, which has COLUMNS and then a column for each swept key."""
    rows = []
    for job, swept_values in zip(jobs, swept([job.overrides for job in jobs]), strict=True):
        cells = asdict(job) | {"overrides": shlex.join(job.overrides)}
        cells["return"] = latest_return.value(job.recent_return, job.evaluation)
        rows.append({column: cells[column] for column in COLUMNS} | swept_values)
    columns = list(rows[0]) if rows else COLUMNS
    durable.replace(folder.table, as_csv(columns, rows))


def _as_mapping(overrides: list[str]) -> dict[str, str]:
    values = {}
    for line in overrides:
        key, _, value = line.partition("=")
        values[key.lstrip("+")] = _unquoted(value)
    return values


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] in "'\"" and value[-1] == value[0]
    return value[1:-1] if is_quoted else value
