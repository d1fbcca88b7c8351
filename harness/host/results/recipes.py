"""What it takes to train a run again, and what the second run is held against."""

import csv
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import groupby, zip_longest
from pathlib import Path

from harness.errors import Refused
from harness.host.runs import code_updates
from harness.storage import inputs, locks, record
from harness.storage.folder import RunFolder
from harness.storage.journal import read_events
from harness.storage.record import Stretch

# The step of the first row in a span of steps, and the checksum of that span's rows.
Mark = tuple[int, int]


@dataclass(frozen=True)
class Recipe:
    stretches: list[Stretch]  # those of a fork's parents, and then the run's own
    files: dict[str, bytes]  # code and first weights, by their checksums
    is_done: bool
    weights: dict[int, str]  # checksums by step
    marks: Callable[[str], Iterable[Mark]]  # of a table, by its file's name
    span_steps: int
    setting: dict[str, str]
    inexact_reasons: list[str]
    withheld: Sequence[str] = ()  # the files and settings that a pack's author kept back

    @staticmethod
    def of(folder: RunFolder, most_marks: int | None = None) -> "Recipe":
        run = record.read(folder)
        begins_at = run.provenance.parents[-1].step if run.provenance.parents else 0
        if locks.is_owned(folder) or not (run.checkpoint_step > begins_at or run.state == "done"):
            raise Refused(f"{folder.path} is still running, or has no checkpoint to compare with.")
        if not run.weights_sha256:
            raise Refused(
                f"{folder.path} has no weights to compare, as when its script tracks no torch module. "
                "Train it again, and compare the two runs' metrics.csv."
            )
        own = run.stretch(run.checkpoint_step, run.weights_sha256)
        own.config = record.read_config(folder, run).plain() | {"env": own.config["env"]}
        stretches = [*(Stretch.model_validate(each.model_dump()) for each in run.provenance.parents), own]
        given = inputs.read(folder, run.provenance.inputs_sha256)
        files = {
            run.provenance.inputs_sha256[name]: given[name] for name in given.keys() - {folder.code.name}
        }
        files |= {
            sha256: code_updates.version(folder, sha256)
            for each in stretches
            for sha256 in each.code_checksums
        }
        weights = weights_by_step(folder) | {each.step: str(each.weights_sha256) for each in stretches}
        span_steps = max(1, math.ceil(own.step / most_marks)) if most_marks else 1
        return Recipe(
            stretches=stretches,
            files=files,
            is_done=run.state == "done",
            weights={step: sha256 for step, sha256 in weights.items() if step <= own.step},
            marks=partial(_marks, folder.path, span_steps, own.step),
            span_steps=span_steps,
            setting=run.provenance.setting,
            inexact_reasons=run.inexact_reasons,
        )

    @property
    def last_step(self) -> int:
        return self.stretches[-1].step

    def difference(self, again: RunFolder, last_step: int) -> tuple[int, str] | None:
        """Returns the first step, up to that one, at which the second run differs, and where that shows."""
        ours = weights_by_step(again)
        found = [
            (step, "the weights")
            for step in ours.keys() & self.weights.keys()
            if ours[step] != self.weights[step]
        ]
        whole = last_step
        if last_step < self.last_step:  # Only whole spans can be compared.
            whole -= last_step % self.span_steps
        for table in (again.episodes, again.metrics):
            # Metrics only date a difference: alone, they also differ with the evaluation's settings.
            if found or table == again.episodes:
                theirs = (each for each in self.marks(table.name) if each[0] <= whole)
                pairs = zip_longest(_marks(again.path, self.span_steps, whole, table.name), theirs)
                unlike = next((pair for pair in pairs if pair[0] != pair[1]), None)
                if unlike:
                    found.append((min(each[0] for each in unlike if each), table.name))
        return min(found, default=None)


def weights_by_step(folder: RunFolder) -> dict[int, str]:
    """Returns the checksum of each checkpoint's weights, since the last `--from-start`."""
    begun_anew = record.read(folder).provenance.begun_anew
    since = datetime.fromisoformat(begun_anew).timestamp() if begun_anew else 0
    return {
        event["step"]: event["weights_sha256"]
        for event in read_events(folder)
        if event["kind"] == "checkpoint" and event["time"] >= since
    }


def _marks(folder: Path, span_steps: int, last_step: int, table: str) -> Iterator[Mark]:
    with (
        suppress(FileNotFoundError),
        (folder / table).open(encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        rows = (row for row in csv.reader(file) if row and row[0].isdecimal() and int(row[0]) <= last_step)
        for _, span in groupby(rows, lambda row: (int(row[0]) - 1) // span_steps):
            lines = [",".join(row).rstrip(",") for row in span]  # A table may gain columns later.
            yield int(lines[0].partition(",")[0]), zlib.crc32("\n".join(lines).encode())
