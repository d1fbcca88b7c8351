"""One worker as the supervisor knows it: its latest vitals, its reports, and how it ended."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from harness.errors import HarnessError
from harness.host.runtimes.base import Process, Runtime, WorkerSpec
from harness.util.secret_values import Hider
from harness.worker.keeper.pressure import NEAR_CAP_SHARE
from harness.worker.protocol import messages
from harness.worker.protocol.messages import Launch, Order, Report

KILL_WAIT_S = 3.0
TAIL_LINES = 400
# The fields of a report, and of an answer in one, that can hold the words of a user's code.
FREE_TEXTS = ("text", "message", "reason", "failure", "end_reason", "inexact_reasons", "notes")


class Worker:
    def __init__(
        self,
        runtime: Runtime,
        spec: WorkerSpec,
        launch: Launch,
        deliver: Callable[["Worker", Report], None],
        *,
        secrets: Sequence[str] = (),
        after: "Worker | None" = None,
        obstacle: str = "",
    ) -> None:
        """Starts a keeper within the limits of `spec`, and gives it the launch.

        `deliver` is called from another thread, last of all with `Gone`. `secrets` names those of the
        launch's variables that no report may show. `after` is a worker that has ended and has a spare,
        which then does this work under the same keeper. With an `obstacle`, it crashes of that unstarted.
        """
        self.cap_bytes = spec.cap_bytes
        self._spec = spec
        self._variables = launch.variables
        self.started = time.time()
        self.vitals = messages.Vitals()
        self.exit: messages.Exited | None = None
        self.last_word: messages.LastWord | None = None
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self.was_stopped = False
        self.process: Process | None = None
        self._output: Iterator[bytes] = iter(())
        self._deliver = deliver
        self._gone = threading.Event()
        self._hider = Hider(launch.variables[name] for name in secrets)

        if after:
            self.process = after.process
            self._output = after._output
        elif obstacle:
            self.last_word = messages.Crashed(message=obstacle)
        else:
            try:
                self.process = runtime.start(spec)
            except HarnessError as error:
                self.last_word = messages.Crashed(message=str(error))
            else:
                self._output = self.process.read()
        if self.process:
            launch = replace(
                launch,
                scratch=self.process.scratch,
                cap_bytes=spec.cap_bytes,
                enforced=bool(runtime.enforcer),
                is_contained=runtime.kind != "local",
            )
            self.tell(launch)
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, order: Order) -> None:
        if self.process:
            with suppress(OSError, ValueError):
                self.process.write(order.encode())

    def resize(self, cap_bytes: int) -> None:
        if self.process and cap_bytes != self.cap_bytes:
            self.process.resize(cap_bytes)
            self.cap_bytes = cap_bytes
            self.tell(messages.SetCap(cap_bytes=cap_bytes))

    def end(self, *, patience_s: float = 0, hung: bool = False) -> None:
        """Gives it that long to end by itself, then has its keeper kill it, then kills the keeper."""
        if not self._gone.wait(patience_s):
            self.tell(messages.Kill(show_stacks=hung))
            self._gone.wait(KILL_WAIT_S)
        if self.process:
            self.process.end()

    def ends_within(self, wait_s: float) -> bool:
        return self._gone.wait(wait_s) or bool(self.exit)

    @property
    def has_spare(self) -> bool:
        return bool(self.exit and self.exit.has_spare)

    def suits(self, spec: WorkerSpec, launch: Launch) -> bool:
        """Says whether its spare has the limits and the environment that a new worker would get."""
        return replace(self._spec, cap_bytes=self.cap_bytes) == spec and self._variables == launch.variables

    @property
    def crash(self) -> messages.Crashed | None:
        return self.last_word if isinstance(self.last_word, messages.Crashed) else None

    @property
    def near_cap(self) -> bool:
        return self.vitals.used_bytes >= NEAR_CAP_SHARE * self.cap_bytes

    @property
    def ran_out_of_memory(self) -> bool:
        if self.exit:
            return bool(self.exit.oom)
        return self.near_cap  # The keeper died too, so only its last reading is left to go by.

    def _listen(self) -> None:
        unfinished = b""
        try:
            for piece in self._output:
                *lines, unfinished = (unfinished + piece).split(b"\n")
                for line in lines:
                    self._receive(without_secrets(Report.decode(line), self._hider))
                if self.has_spare:  # What comes next is the next worker's.
                    break
        finally:
            self._gone.set()
            self._deliver(self, messages.Gone())

    def _receive(self, report: Report) -> None:
        if isinstance(report, messages.Stopping | messages.Halted):
            self.was_stopped = True
        match report:
            case messages.Exited():
                self.vitals = report
                self.exit = report
            case messages.Vitals():
                self.vitals = report
            case messages.LastWord():
                self.last_word = report
            case messages.Output():
                self.tail.append(report.text)
                self._deliver(self, report)
            case messages.Stopping():
                pass
            case _:
                self._deliver(self, report)


class Standby:
    """Keeps a dead trainer's container or process group for the next trainer, if a spare waits in it."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def keep(self, worker: Worker) -> None:
        """Keeps a worker that has a spare, and ends any other."""
        if worker.has_spare:
            self._worker = worker
        else:
            worker.end()

    def take(self, spec: WorkerSpec, launch: Launch) -> Worker | None:
        """Hands over the worker that was kept, if it suits this start."""
        if self._worker and not self._worker.suits(spec, launch):
            self.end()
        worker = self._worker
        self._worker = None
        return worker

    def end(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None


def without_secrets(report: Report, hider: Hider) -> Report:
    """Returns the report with the secrets hidden in its texts, before anything logs or stores it."""
    if not hider:
        return report
    return replace(report, **_hidden_in(vars(report), hider))


def _hidden_in(values: dict[str, Any], hider: Hider) -> dict[str, Any]:
    hidden = dict(values)
    for name, value in values.items():
        if name == "answer":
            hidden[name] = _hidden_in(value, hider)
        elif name in FREE_TEXTS and isinstance(value, str):
            hidden[name] = hider.hide_in_output(value)
        elif name in FREE_TEXTS:
            hidden[name] = hider.hide_in_tree(value)
    return hidden
