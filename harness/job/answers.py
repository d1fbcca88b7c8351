"""The envs' answers to the calls that a script makes while it sets itself up.

A restart runs that code again, when the envs are already as the checkpoint has them. So each such call is
answered from here, and does not reach the envs a second time.
"""

from collections.abc import Callable
from typing import Any

from harness.job.trail import digest
from harness.util import trees
from harness.util.trees import State


class Answers:
    """Keeps the answers of each stretch of setup by its number. Stretch 0 is all before the loop."""

    def __init__(self) -> None:
        self._stretches: dict[str, list[State]] = {}
        self._stretch: str | None = "0"
        self._calls = 0  # in this stretch

    def begin(self, stretch: int) -> None:
        self._stretch = str(stretch)
        self._calls = 0

    def stop(self) -> None:
        """Keeps no more answers, since a restart does not repeat the calls that follow."""
        self._stretch = None

    def of(self, request: tuple[Any, ...], ask: Callable[..., list[Any]]) -> list[Any]:
        """Returns what the same request got at this place the first time, or else asks."""
        if self._stretch is None:
            return ask(*request)
        kept = self._stretches.setdefault(self._stretch, [])
        place = self._calls
        try:
            key = digest(request)
        except TypeError:  # It cannot reach the envs either, and `ask` says why.
            return ask(*request)
        if place >= len(kept) or kept[place]["request"] != key:
            kept[place : place + 1] = [{"request": key, "answers": trees.copy(ask(*request))}]
        self._calls += 1
        return trees.copy(kept[place]["answers"])

    def state_dict(self) -> State:
        return dict(self._stretches)

    def load_state_dict(self, state: State) -> None:
        self._stretches = dict(state)
