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
from harness.supervise.caps import Caps
from harness.supervise.crew import Crew, Task
from harness.supervise.evaluations import Evaluations
from harness.supervise.failure import Failure
from harness.supervise.member import Message
from harness.supervise.runtimes.base import Runtime


class ErrandFailed(HarnessError):
    def __init__(self, failure: Failure, explained: bool) -> None:
        """An `explained` failure is one that the job put into words itself."""
        super().__init__(failure.detail if explained else str(failure))
        self.failure, self.explained = failure, explained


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


def run(runtime: Runtime, task: Task, caps: Caps) -> Answer:
    """Only a failure in an evaluation's episode is worth another try."""
    evaluations = Evaluations()
    while True:
        attempt = replace(task, arguments=task.arguments | {"evaluated": evaluations.notes})
        with Crew(runtime, attempt, caps, lambda _: None) as crew:
            for event in crew.events():
                if isinstance(event, Failure):
                    if not evaluations.excuse(event):
                        raise ErrandFailed(event, False)
                elif event:
                    evaluations.report(event)
        word, failure = crew.trainer.last_word, crew.trainer_failure()
        if word["kind"] == "finished":
            return Answer(word, crew.peaks())
        if crew.trainer.was_stopped or not evaluations.excuse(failure):
            raise ErrandFailed(failure, word["kind"] == "failed" and failure.cause == "crash")
