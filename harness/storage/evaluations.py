"""evals/: what `eval` has found, with a file for each policy and each set of conditions."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress

from pydantic import BaseModel, JsonValue

from harness.storage import scoring
from harness.storage.folder import RunFolder
from harness.util import durable

FIRST_RULES = 1  # of a file that names none


class Conditions(BaseModel):
    policy: str  # `latest`, `best`, or the step that was asked for
    step: int
    weights_sha256: str
    episodes: int  # that were asked for
    changes: dict[str, JsonValue]  # to the settings that the run was trained with
    max_steps: int | None = None  # None for eval.max_steps=auto
    rules: int = scoring.RULES

    @property
    def file_name(self) -> str:
        text = json.dumps([getattr(self, name) for name in Conditions.model_fields], sort_keys=True)
        return f"{self.step}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.json"


class Kept(Conditions):
    returns: list[float]  # of the episodes that did not fail
    lengths: list[int]
    failed_episodes: int = 0
    failure: str | None = None  # what went wrong in the last of those
    cut_at: int | None = None  # the step at which the episodes were cut, if any was
    # What `returns` would be if they had been cut, to compare them with those of a run that was.
    returns_if_cut: list[float] | None = None


def keep(folder: RunFolder, found: Kept) -> None:
    with durable.writing(folder.evaluations):
        folder.evaluations.mkdir(exist_ok=True)
    durable.replace(folder.evaluations / found.file_name, found.model_dump_json(indent=1).encode() + b"\n")


def read(folder: RunFolder, pattern: str = "*.json") -> Iterator[Kept]:
    """Yields the kept evaluations. One that is damaged is passed over, so `eval` plays it again."""
    for path in sorted(folder.evaluations.glob(pattern)):
        with suppress(OSError, ValueError):
            found = Kept.model_validate_json(path.read_bytes())
            if "rules" not in found.model_fields_set:
                found.rules = FIRST_RULES
                found.failed_episodes = found.episodes - len(found.returns)
            if found.returns:
                yield found
