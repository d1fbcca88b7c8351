"""sweep.json, which a sweep's owner writes, and jobs.jsonl, the index of its jobs and their overrides."""

import json
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, JsonValue

from harness.config import checking
from harness.config.sweeps import SweepSettings
from harness.errors import Corrupt
from harness.storage.configs import StoredConfig, StoredSweepSettings
from harness.storage.folder import FORMAT, SweepFolder, require_format
from harness.storage.journal import append_lines, read_lines
from harness.storage.record import RunState
from harness.util import durable

# Raise this when a change makes a trial's new scores incomparable with stored ones.
RULES = 2


class Resources(BaseModel):
    """How a sweep's memory and CPUs are shared out. A cluster may leave the totals open."""

    memory_bytes: int | None
    cpus: float | None
    reserve_bytes: int  # for the sweep's own processes on this machine
    worker_bytes: int  # for the process that supervises one job
    slots: int  # the most jobs that can run at once


class SweepRecord(BaseModel):
    format: int = FORMAT
    kind: Literal["multirun", "search"]
    state: RunState = "running"
    message: str | None = None
    command: list[str]
    created: str
    starts: int = 0
    settings: StoredSweepSettings
    allotment: Resources
    own_peak_bytes: int = 0  # With runtime=local, that has the jobs in it.
    scratch: str | None = None  # Ray's temporary folder, while there is one
    # What a search's trials start from.
    base_config: StoredConfig | None = None
    inputs_sha256: dict[str, str] = {}
    asked_sha256: str | None = None  # of all its settings, for run.if_exists=resume
    rules: int = 1  # by which a search scores its trials

    @property
    def checked_settings(self) -> SweepSettings:
        return checking.validate_as(SweepSettings, self.settings)

    def set_trials(self, trials: int) -> None:
        settings = self.settings | {"search": self.settings["search"] | {"trials": trials}}
        self.settings = checking.validate_as(SweepSettings, settings).model_dump(mode="json")

    def write(self, folder: SweepFolder) -> None:
        durable.replace(folder.record, self.model_dump_json(indent=1).encode() + b"\n")


class Entry(BaseModel):
    """One job. `verdict` and `cause` hold what its own run.json cannot say."""

    number: int
    overrides: list[str]
    verdict: Literal["failed", "pruned"] | None = None
    cause: str | None = None
    point: dict[str, JsonValue] = {}  # a trial's values, with each choice as its place in the list
    score: float | None = None
    # What the score rests on: its step, its episodes, the step at which those were cut, and its rules.
    step: int | None = None
    episodes: int | None = None
    cut_at: int | None = None
    rules: int = 1

    @property
    def is_finalist(self) -> bool:
        """Says whether it is a trial that ran to its end, and has a score."""
        return not self.verdict and self.score is not None

    @property
    def is_over(self) -> bool:
        return bool(self.verdict) or self.is_finalist

    def judged(self, verdict: str | None, cause: str | None = None) -> "Entry":
        """Returns the job's next line, which has no score."""
        kept = self.model_dump(include={"number", "overrides", "point"})
        return Entry.model_validate(kept | {"verdict": verdict, "cause": cause, "rules": RULES})


def read(folder: SweepFolder) -> SweepRecord:
    try:
        values = json.loads(folder.record.read_bytes())
        require_format(values["format"], folder.record)
        return SweepRecord.model_validate(values)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        remedy = "Each job's folder can still be resumed by itself."
        raise Corrupt(f"{folder.record} is damaged: {str(error).splitlines()[0]}. {remedy}") from error


def enter(folder: SweepFolder, entries: Iterable[Entry]) -> None:
    append_lines(folder.index, b"".join(entry.model_dump_json().encode() + b"\n" for entry in entries))
    durable.sync_file(folder.index)


def entries(folder: SweepFolder) -> list[Entry]:
    """Returns each job's last line in the index, in the order of their numbers."""
    try:
        latest = {entry.number: entry for entry in map(Entry.model_validate, read_lines(folder.index))}
    except ValueError as error:
        raise Corrupt(f"{folder.index} is damaged: {str(error).splitlines()[0]}.") from error
    return [latest[number] for number in sorted(latest)]
