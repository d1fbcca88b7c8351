"""Runs one episode of a simulator's loop in a thread that takes turns with its caller.

Only one of the two runs at any time, so the loop behaves as if the caller had called it.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from harness.errors import EnvFault

_CUT = object()  # in place of an action
_NO_ACTION = object()
NOT_STOPPED = (
    "The episode was cut short, and {:g} s later simulate() still went on. Let EpisodeCutShort pass, or "
    "override stop_simulation() to ask the simulator to stop."
)
WHILE_STOPPING = (
    "This was raised while an episode was cut short. If the simulator takes EpisodeCutShort for an error, "
    "override stop_simulation()."
)


class EpisodeCutShort(BaseException):
    """Unwinds `simulate` when its episode is cut short. It passes an `except Exception`."""


@dataclass
class Ended:
    """How a loop has ended."""

    returned: Any = None
    error: BaseException | None = None

    def result(self) -> Any:
        """Returns what the loop returned, or raises its error with the loop's own traceback."""
        if isinstance(self.error, SystemExit):
            failure = RuntimeError(f"the simulator called sys.exit({self.error.code!r})")
            raise failure.with_traceback(self.error.__traceback__)
        if self.error is not None:
            raise self.error
        return self.returned


class Handoff(threading.Thread):
    """The loop's thread. `exchange` is for the loop, and `start`, `resume` and `cut_short` for its caller."""

    def __init__(
        self, loop: Callable[[], Any], stop: Callable[[], None], any_action: Callable[[], Any], limit_s: float
    ) -> None:
        """`stop` asks the loop to end, within `limit_s`. `any_action` serves one that has had no action."""
        super().__init__(name="simulate", daemon=True)
        self._loop = loop
        self._stop_loop = stop
        self._any_action = any_action
        self._limit_s = limit_s
        self._actions: SimpleQueue[Any] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._last_action = _NO_ACTION
        self._deadline: float | None = None  # once the loop has been asked to stop
        self._error: BaseException | None = None  # the first
        self._is_given_up = False
        self.cleanups = ExitStack()  # for when the loop has ended

    def start(self) -> Any:
        """Starts the loop, and returns what it first exchanges, or how it has `Ended`."""
        if not isinstance(sys.unraisablehook, _SwallowedErrors):
            sys.unraisablehook = _SwallowedErrors(sys.unraisablehook)
        super().start()
        return self._reply()

    def resume(self, action: Any) -> Any:
        """Gives the loop its action, and returns what it next exchanges, or how it has `Ended`."""
        self._actions.put(action)
        return self._reply()

    def cut_short(self) -> Ended:
        reply = self.resume(_CUT)
        while not isinstance(reply, Ended):  # Ctrl-C has left an earlier reply unread.
            reply = self._reply()
        return reply

    def exchange(self, step: Any) -> Any:
        if self._deadline is None:
            self._replies.put(step)
            action = self._actions.get()
            if action is not _CUT:
                self._last_action = action
                return action
        self._insist_on_stop()
        if self._last_action is _NO_ACTION:
            self._last_action = self._any_action()
        return self._last_action

    def run(self) -> None:
        returned = None
        try:
            returned = self._loop()
        except BaseException as error:
            self._note(error)
        self._replies.put(Ended(returned, self._error))

    def on_swallowed(self, error: BaseException) -> None:
        """Ends the episode after an error in a callback, which the simulator has not seen."""
        self._note(error)
        with suppress(EpisodeCutShort):
            self._insist_on_stop()

    def _note(self, error: BaseException) -> None:
        is_stopping = self._deadline is not None
        if self._error is not None or (is_stopping and isinstance(error, EpisodeCutShort)):
            return
        if is_stopping:
            error.add_note(WHILE_STOPPING)
        self._error = error

    def _insist_on_stop(self) -> None:
        """Asks the loop to stop. One that is still running at the deadline fails, and is held for good."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._limit_s
            self._stop_loop()
        elif time.monotonic() > self._deadline:
            self._is_given_up = True
            self._replies.put(Ended(error=self._error or EnvFault(NOT_STOPPED.format(self._limit_s))))
            threading.Event().wait()

    def _reply(self) -> Any:
        reply = self._replies.get()
        if isinstance(reply, Ended):
            if not self._is_given_up:
                self.join()
            self.cleanups.close()
        return reply


class _SwallowedErrors:
    """Python's hook for an error that cannot be raised, to which ctypes and CFFI hand a callback's."""

    def __init__(self, usual: Callable[[Any], Any]) -> None:
        self._usual = usual

    def __call__(self, unraisable: Any) -> None:
        thread = threading.current_thread()
        origin = unraisable.err_msg or ""
        is_callbacks = "ctypes callback" in origin or "cffi callback" in origin
        if isinstance(thread, Handoff) and is_callbacks:
            thread.on_swallowed(unraisable.exc_value)
        elif not isinstance(unraisable.exc_value, EpisodeCutShort):
            self._usual(unraisable)
