"""A job that gives an answer from a throwaway folder, as the probe and `eval` do."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness import assets, durable
from harness.errors import HarnessError, Refused, WriteFailed
from harness.runs import inputs, locks
from harness.runs.folder import RunFolder
from harness.supervise import claims
from harness.supervise.caps import Caps
from harness.supervise.crew import Crew, Task
from harness.supervise.evaluations import Evaluations
from harness.supervise.failure import Failure
from harness.supervise.member import Message
from harness.supervise.runtimes.base import Runtime


class ErrandFailed(HarnessError):
    def __init__(self, failure: Failure, error: str | None = None) -> None:
        """`error` names the kind of error, if the job put the failure into words itself."""
        super().__init__(failure.detail if error else str(failure))
        self.failure, self.error = failure, error


@dataclass(frozen=True)
class Answer:
    message: Message
    peaks: dict[str, int]


def scratch_root() -> Path:
    return assets.cache_dir() / "scratch"


@contextmanager
def scratch_folder(kind: str, given: inputs.Inputs) -> Iterator[RunFolder]:
    try:
        with durable.writing(scratch_root()):
            scratch_root().mkdir(parents=True, exist_ok=True)
            folder = RunFolder(Path(tempfile.mkdtemp(dir=scratch_root(), prefix=f"{kind}-")))
        try:
            with locks.own(folder):
                folder.make_subfolders()
                inputs.write(folder, given)
                yield folder
        finally:
            shutil.rmtree(folder.path, ignore_errors=True)
    except WriteFailed as error:
        raise Refused(f"{error} Set HARNESS_CACHE to a folder that can be written.") from error


def run(runtime: Runtime, task: Task, caps: Caps, wait: claims.Wait | None = None) -> Answer:
    """Only a failure in an evaluation's episode is worth another try."""
    evaluations = Evaluations()
    demand = claims.Demand(task.folder.name, caps.total_bytes, task.config.gpus)
    with claims.hold(demand, runtime, wait) as claim:
        while True:
            attempt = replace(task, arguments=task.arguments | {"evaluated": evaluations.notes})
            with Crew(runtime, attempt, caps, claim, lambda _: None) as crew:
                _follow(crew, evaluations)
            word, failure = crew.trainer.last_word, crew.trainer_failure()
            if word["kind"] == "finished":
                return Answer(word, crew.peaks())
            if word["kind"] == "failed" and failure.cause == "crash":
                raise ErrandFailed(failure, word["error"])
            if crew.trainer.was_stopped or not evaluations.excuse(failure):
                raise ErrandFailed(failure)


def _follow(crew: Crew, evaluations: Evaluations) -> None:
    for event in crew.events():
        if isinstance(event, Failure):
            if not evaluations.excuse(event):
                raise ErrandFailed(event)
        elif event:
            evaluations.report(event)
