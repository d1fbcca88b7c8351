"""One worker as the supervisor knows it: its latest pulse, its messages, and how it ended."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from harness.errors import HarnessError
from harness.supervise.runtimes.base import Box, Process, Runtime
from harness.worker.pressure import NEAR_CAP_SHARE
from harness.worker.pulse import FIELDS

Message = dict[str, Any]

LAST_WORDS = ("finished", "stopped", "failed", "error")
KILL_WAIT_S = 3.0


class Member:
    def __init__(
        self, runtime: Runtime, box: Box, launch: Message, deliver: Callable[["Member", Message], None]
    ) -> None:
        """`deliver` is called from another thread, last of all with a message of the kind `gone`."""
        self.cap_bytes, self.started = box.cap_bytes, time.time()
        self.pulse: Message = dict.fromkeys((*FIELDS, "used_bytes", "peak_bytes"), 0)
        self.exit: Message | None = None
        self.last_word: Message = {"kind": None}
        self.was_stopped = False
        self.process: Process | None = None
        self._deliver, self._gone = deliver, threading.Event()
        try:
            self.process = runtime.start(box)
        except HarnessError as error:
            self.last_word = {"kind": "error", "message": str(error)}
        else:
            enforced = runtime.kind == "docker"
            self.tell(**launch, scratch=self.process.scratch, cap_bytes=box.cap_bytes, enforced=enforced)
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, **message: Any) -> None:
        if self.process:
            with suppress(OSError, ValueError):
                self.process.write(json.dumps(message).encode() + b"\n")

    def resize(self, cap_bytes: int) -> None:
        if self.process and cap_bytes != self.cap_bytes:
            self.process.resize(cap_bytes)
            self.cap_bytes = cap_bytes
            self.tell(kind="cap", cap_bytes=cap_bytes)

    def end(self, *, patience_s: float = 0) -> None:
        """Gives it that long to end by itself, then has its keeper kill it, then kills the keeper."""
        if not self._gone.wait(patience_s):
            self.tell(kind="kill")
            self._gone.wait(KILL_WAIT_S)
        if self.process:
            self.process.end()

    def ends_within(self, wait_s: float) -> bool:
        return self._gone.wait(wait_s) or bool(self.exit)

    @property
    def near_cap(self) -> bool:
        return self.pulse["used_bytes"] >= NEAR_CAP_SHARE * self.cap_bytes

    @property
    def ran_out_of_memory(self) -> bool:
        """If the keeper died too, only its last reading is left to go by."""
        return bool(self.exit["oom"]) if self.exit else self.near_cap

    def _listen(self) -> None:
        unfinished = b""
        try:
            for piece in self.process.read() if self.process else ():
                *lines, unfinished = (unfinished + piece).split(b"\n")
                for line in lines:
                    self._receive(line)
        finally:
            self._gone.set()
            self._deliver(self, {"kind": "gone"})

    def _receive(self, line: bytes) -> None:
        try:
            message = json.loads(line)
            kind = message["kind"]
        except (KeyError, TypeError, ValueError):  # The keeper's own error output.
            kind, message = "log", {"kind": "log", "text": line.decode(errors="replace")}
        self.was_stopped |= kind in ("stopping", "stopped")
        if kind == "pulse":
            self.pulse = message
        elif kind == "exit":
            self.pulse = self.exit = message
        elif kind in LAST_WORDS:
            self.last_word = message
        else:
            self._deliver(self, message)
