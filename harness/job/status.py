"""Where a job stands: its step, whether it is inside a turn, and what has been said of its result."""

from collections.abc import Callable
from time import monotonic

import numpy as np

from harness.errors import Refused
from harness.job.parts import Part
from harness.util.trees import State
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link

MAX_REASONS = 10
WHOLE_NUMBERS = (int, np.integer)


class Status(Part):
    def __init__(self, link: Link, total_steps: int) -> None:
        self.step = 0
        self.start_step = 0  # of this process
        self.turn_step = 0  # at which the present turn began
        self.total_steps = total_steps  # A probe may lift it.
        self.is_resumed = False
        self.has_begun = False
        self.is_in_turn = False
        self.was_counted = False  # whether `advance` was called in this turn
        self.counts_turns = True  # whether a turn that was not counted is one step
        self.end_reason: str | None = None
        self.inexact_reasons: list[str] = []
        self.reason_to_save: str | None = None  # after this turn
        # The first step and the first time at which something may be due between two turns.
        self.quiet_until_step = 0
        self.quiet_until_s = 0.0
        self.on_stop_in_turn: Callable[[], None] = lambda: None
        self._link = link
        self._configured_steps = total_steps

    @property
    def is_over(self) -> bool:
        return self.step >= self.total_steps or bool(self.end_reason)

    def advance(self, steps: int) -> None:
        if not isinstance(steps, WHOLE_NUMBERS) or steps < 0:
            raise Refused(f"run.advance() takes a whole number of steps, and was given {steps!r}.")
        if not self.is_in_turn:
            raise outside_a_turn("run.advance()")
        self.step += int(steps)
        self.was_counted = True
        self._link.heartbeat.set_step(self.step)

    def is_quiet(self) -> bool:
        """Says whether nothing is due after this step, so that the work between two turns may be left out."""
        return (
            self.step < self.quiet_until_step
            and monotonic() < self.quiet_until_s
            and not self._link.stop_asked
        )

    def finish(self, reason: str) -> None:
        """Ends the run after this turn. The first reason counts."""
        self.end_reason = self.end_reason or reason
        self.quiet_until_step = 0

    def beat(self) -> None:
        """Gives a sign of life. Inside a turn, it may raise Stopped."""
        if self.is_in_turn:
            self._link.heartbeat.beat(Phase.WORKING)
            if self._link.stop_asked:
                self.on_stop_in_turn()
        elif self.has_begun:
            self._link.heartbeat.beat(Phase.CLOSING)
        else:
            self._link.heartbeat.beat(Phase.STARTING)

    def inexact(self, reason: str) -> None:
        if reason not in self.inexact_reasons:
            self.inexact_reasons = [*self.inexact_reasons, reason][:MAX_REASONS]
            self._link.send(messages.Inexact(step=self.step, reason=reason))

    def save_soon(self, reason: str) -> None:
        """Asks for a checkpoint after this turn."""
        self.reason_to_save = self.reason_to_save or reason
        self.quiet_until_step = 0

    def require_setup(self, method: str) -> None:
        """Refuses a call of `run.<method>()` once the loop has begun."""
        if self.has_begun:
            raise Refused(f"Call run.{method}() before run.steps(), so that a restart comes to it first.")

    def start(self, state: State) -> None:
        if not state:
            return
        self.is_resumed = True
        self.step = state["step"]
        self.start_step = self.step
        self.turn_step = self.step
        self.end_reason = state["end_reason"]
        self.inexact_reasons = state["inexact_reasons"]

    def begin(self) -> None:
        self.has_begun = True

    def fingerprints(self) -> dict[str, int]:
        return {"train.steps": self.total_steps}

    def save(self) -> State:
        return {
            "step": self.step,
            "total_steps": self._configured_steps,
            "end_reason": self.end_reason,
            "inexact_reasons": self.inexact_reasons,
        }


def outside_a_turn(call: str) -> Refused:
    """Returns the refusal of a call that was made outside the loop."""
    return Refused(
        f"{call} belongs inside `for step in run.steps():`. Outside it, a restart would do it again."
    )
