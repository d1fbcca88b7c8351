"""Remembers an evaluation under way, so that it outlives the processes that a faulty env takes down."""

from collections import Counter
from typing import Any

from harness.supervise.failure import Failure
from harness.supervise.member import Message

MAX_DEATHS = 2


class Evaluations:
    def __init__(self) -> None:
        self.notes: dict[str, Any] = {}  # each episode's result, or None for one to leave out
        self._deaths: Counter[str] = Counter()
        self._step = -1

    def report(self, message: Message) -> None:
        if message["kind"] == "evaluated":
            self.notes[self._key(message["step"], message["episode"])] = message["played"]

    def excuse(self, failure: Failure) -> bool:
        """Whether evaluation is to blame, so that the failure does not count against the run."""
        if failure.eval_episode is None:
            return False
        key = self._key(failure.step, failure.eval_episode)
        self._deaths[key] += 1
        if failure.role == "trainer" and self._deaths[key] >= MAX_DEATHS:
            self.notes[key] = None
        return True

    def _key(self, step: int, episode: int) -> str:
        if step > self._step:
            self._step, self.notes, self._deaths = step, {}, Counter()
        return f"{step}:{episode}"
