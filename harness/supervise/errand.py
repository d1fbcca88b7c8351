"""A job that is run once and gives an answer, as the probe does."""

from dataclasses import dataclass

from harness.errors import HarnessError
from harness.supervise.caps import Caps
from harness.supervise.crew import Crew, Task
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


def run(runtime: Runtime, task: Task, caps: Caps) -> Answer:
    with Crew(runtime, task, caps, lambda _: None) as crew:
        for event in crew.events():
            if isinstance(event, Failure):
                raise ErrandFailed(event, False)
    word, failure = crew.trainer.last_word, crew.trainer_failure()
    if word["kind"] != "finished":
        raise ErrandFailed(failure, word["kind"] == "failed" and failure.cause == "crash")
    return Answer(word, crew.peaks())
