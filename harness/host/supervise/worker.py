"""One worker as the supervisor knows it: its latest vitals, its reports, and how it ended."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from harness.errors import HarnessError
from harness.host.runtimes.base import Process, Runtime, WorkerSpec
from harness.util.secret_values import Hider
from harness.worker.keeper.memory import NEAR_CAP_SHARE
from harness.worker.protocol import messages
from harness.worker.protocol.messages import Order, Report, Task

KILL_WAIT_S = 3.0
TAIL_LINES = 400
# The fields of a report, and of an answer in one, that can hold the words of a user's code.
FREE_TEXTS = ("text", "message", "reason", "end_reason", "inexact_reasons", "notes")


@dataclass(frozen=True)
class Work:
    module: str
    task: Task
    grace_s: float  # from a stop to a kill
    sample_s: float  # between two readings of its memory
    turn_grace_s: float = 0  # from a stop to a kill, while it gives signs of life
    wants_spare: bool = False
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # for its environment
    secrets: tuple[str, ...] = ()  # the names of those that no report may show


class Worker:
    def __init__(
        self,
        runtime: Runtime,
        spec: WorkerSpec,
        work: Work,
        deliver: Callable[["Worker", Report], None],
        after: "Worker | None" = None,
    ) -> None:
        """`deliver` is called from another thread, last of all with `Gone`.

        `after` has ended and has a spare, which does this work under the same keeper.
        """
        self.cap_bytes, self.started = spec.cap_bytes, time.time()
        self.vitals = messages.Vitals()
        self.exit: messages.Exited | None = None
        self.last_word: messages.LastWord | None = None
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self.was_stopped = False
        self.process: Process | None = None
        self._deliver, self._gone, self._protocol = deliver, threading.Event(), 1
        self._output: Iterator[bytes] = iter(())
        self._hider = Hider(work.variables[name] for name in work.secrets)
        try:
            self.process = after.process if after else runtime.start(spec)
        except HarnessError as error:
            self.last_word = messages.Crashed(message=str(error))
        if self.process:
            self._output = after._output if after else self.process.read()
            launch = messages.Launch(
                module=work.module,
                job=asdict(work.task),
                scratch=self.process.scratch,
                cap_bytes=spec.cap_bytes,
                enforced=bool(runtime.enforcer),
                is_contained=runtime.kind != "local",
                grace_s=work.grace_s,
                sample_s=work.sample_s,
                turn_grace_s=work.turn_grace_s,
                wants_spare=work.wants_spare,
                variables=work.variables,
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

    @property
    def crash(self) -> messages.Crashed | None:
        return self.last_word if isinstance(self.last_word, messages.Crashed) else None

    @property
    def near_cap(self) -> bool:
        return self.vitals.used_bytes >= NEAR_CAP_SHARE * self.cap_bytes

    @property
    def ran_out_of_memory(self) -> bool:
        """If the keeper died too, only its last reading is left to go by."""
        return bool(self.exit.oom) if self.exit else self.near_cap

    def _listen(self) -> None:
        unfinished = b""
        try:
            for piece in self._output:
                *lines, unfinished = (unfinished + piece).split(b"\n")
                for line in lines:
                    self._receive(without_secrets(Report.decode(line, self._protocol), self._hider))
                if self.has_spare:  # What comes next is the next worker's.
                    break
        finally:
            self._gone.set()
            self._deliver(self, messages.Gone())

    def _receive(self, report: Report) -> None:
        if self._protocol > messages.PROTOCOL:
            return
        self.was_stopped |= isinstance(report, messages.Stopping | messages.Halted)
        match report:
            case messages.Hello(protocol=protocol):
                self._protocol = protocol
                if protocol > messages.PROTOCOL:
                    newer = f"The run's image is of a later release, with protocol {protocol}."
                    self.last_word = messages.Failed(error="Refused", message=f"{newer} Upgrade the harness.")
                    self.tell(messages.Kill())
                else:
                    self._deliver(self, report)
            case messages.Exited():
                self.vitals = self.exit = report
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


def without_secrets(report: Report, hider: Hider) -> Report:
    """Returns the report with the secrets hidden in its texts, before anything logs or stores it."""
    return replace(report, **_hidden_in(vars(report), hider)) if hider else report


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
