"""A job's end of the line to its keeper, and through that to the supervisor."""

import faulthandler
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from harness.errors import HarnessError
from harness.worker import family
from harness.worker.pulse import Pulse


class Stopped(Exception):
    """A stop was asked for while the job was waiting or rebuilding."""


class Link:
    def __init__(self, scratch: Path) -> None:
        # Private copies, so that nothing which an env prints or reads can touch the messages.
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.job: dict[str, Any] = json.loads(self._input.readline())
        self.scratch = scratch
        self.pulse = Pulse(scratch)
        self.stop_asked = False
        self._orders: set[tuple[str, Any]] = set()
        self._sending = threading.Lock()
        self._pid = os.getpid()
        for name in (signal.SIGTERM, signal.SIGINT):
            signal.signal(name, self._on_signal)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        with self._sending, suppress(OSError):
            self._output.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")
            self._output.flush()

    def take(self, kind: str, subject: Any = None) -> bool:
        """Whether this order has come. Each is taken once."""
        if not self._orders or (kind, subject) not in self._orders:
            return False
        self._orders.remove((kind, subject))
        return True

    def check_stop(self) -> None:
        if self.stop_asked:
            raise Stopped

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # A process that the env forked expects the signal to end it.
            os._exit(128 + number)
        self.stop_asked = True

    def _listen(self) -> None:
        for line in self._input:
            order = json.loads(line)
            if order["kind"] == "stop":
                self.stop_asked = True
            else:
                self._orders.add((order["kind"], order.get("subject")))
        family.kill_all()  # The keeper is dead, so nothing watches this job.
        os._exit(1)


def run_job(main: Callable[[Link], None]) -> NoReturn:
    """A `failed` job would fail again. After an `error` or a silent end, a restart may help."""
    link = Link(Path(sys.argv[1]))
    faulthandler.enable()
    code = 1
    try:
        main(link)
        code = 0
    except Stopped:
        link.send("stopped")
        code = 0
    except HarnessError as error:
        traceback.print_exc()
        link.send("failed", error=type(error).__name__, message=str(error))
    except BaseException as error:
        traceback.print_exc()
        link.send("error", error=type(error).__name__, message=_describe(error, link.scratch))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # An env's threads must not keep the process alive.


def _describe(error: BaseException, scratch: Path) -> str:
    """The error, and where it was raised: in the user's own code, if that was on the way."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([frame for frame in frames if Path(frame.filename).is_relative_to(scratch)] or frames)[-1]
    return f"{type(error).__name__}: {error!s:.600}, at {Path(frame.filename).name} line {frame.lineno}"
