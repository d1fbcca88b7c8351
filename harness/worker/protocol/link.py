"""A worker's end of the line to its keeper, and through that to the supervisor."""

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
from typing import IO, NoReturn

from harness.errors import HarnessError
from harness.worker.keeper import process_tree, spare
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Heartbeat
from harness.worker.protocol.messages import Order, Report, Task

# Tells a script's process how to reach the worker that started it.
SCRIPT_VARIABLE = "HARNESS_LINK"
TAKEN, NOT_EXPECTED = "taken", "unexpected"  # its values where there is no way
INTERRUPTED = 130


class Stopped(SystemExit):
    """A stop was asked for. It passes a script's `except Exception`, and ends it with no traceback."""

    def __init__(self) -> None:
        super().__init__(INTERRUPTED)


class Link:
    """By itself, a link to a listener in the same process: there is no keeper, and no sidecar to be had."""

    is_supervised = False

    def __init__(self, task: Task, scratch: Path, deliver: Callable[[Report], None]) -> None:
        self.task, self.scratch, self.send = task, scratch, deliver
        self.heartbeat = Heartbeat(scratch, create=not self.is_supervised)
        self.stop_asked = False
        self.stop_must_wait = False  # for the end of a turn that cannot be saved half done
        self._orders: set[Order] = set()

    def take(self, order: Order) -> bool:
        """Whether this order has come. Each is taken once."""
        if not self._orders or order not in self._orders:
            return False
        self._orders.remove(order)
        return True

    def check_stop(self) -> None:
        if self.stop_asked and not self.stop_must_wait:
            raise Stopped

    def report(self, error: BaseException) -> None:
        """The last word of work that this error has ended."""
        name = type(error).__name__
        if isinstance(error, HarnessError):
            self.send(messages.Failed(error=name, message=str(error)))
        elif name == "BdbQuit":
            self.send(messages.Failed(error=name, message="breakpoint() needs a terminal. Add --debug."))
        else:
            self.send(messages.Crashed(error=name, message=self._describe(error)))

    def _describe(self, error: BaseException) -> str:
        """The error, and where it was raised: in the user's own code, if that was on the way."""
        frames, homes = traceback.extract_tb(error.__traceback__), (str(self.scratch), self.task.folder)
        own = [frame for frame in frames if frame.filename.startswith(homes)]
        where = [f", at {Path(frame.filename).name} line {frame.lineno}" for frame in (own or frames)[-1:]]
        return "".join([f"{type(error).__name__}: {error!s:.600}", *where])


class StreamLink(Link):
    is_supervised = True

    def __init__(
        self, scratch: Path, orders: IO[bytes], reports: IO[bytes], task: Task | None = None
    ) -> None:
        super().__init__(task or _read_task(orders), scratch, self._write)
        self.on_order: Callable[[Order], None] = lambda _: None
        self._input, self._output = orders, reports
        self._sending, self._pid = threading.Lock(), os.getpid()
        if threading.current_thread() is threading.main_thread():
            for name in process_tree.STOP_SIGNALS:
                signal.signal(name, self._on_signal)
        threading.Thread(target=self._listen, daemon=True).start()

    def _write(self, report: Report) -> None:
        with self._sending, suppress(OSError):
            self._output.write(report.encode())
            self._output.flush()

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # A process that the env forked expects the signal to end it.
            os._exit(128 + number)
        self.stop_asked = True

    def _listen(self) -> None:
        with suppress(OSError):
            for order in map(Order.decode, self._input):
                self.stop_asked |= isinstance(order, messages.Stop)
                self._orders.add(order)
                self.on_order(order)
        process_tree.kill_all()  # The keeper is dead, so nothing watches this work.
        os._exit(1)


def run_worker(main: Callable[[Link], None], prepare: Callable[[Task], bool] = lambda _: False) -> NoReturn:
    """The body of each module that a keeper starts. `prepare` says whether a spare may be forked after it."""
    orders, reports = _take_streams()
    task, line, problem = _read_task(orders), spare.take_line(), None
    faulthandler.enable()
    try:
        may_fork = prepare(task)
    except Exception as error:
        may_fork, problem = False, error
    if line:
        with line:
            while may_fork and spare.fork(line, (orders, reports)):
                orders, reports = _take_streams()
                task = _read_task(orders)
    link = StreamLink(Path(sys.argv[1]), orders, reports, task)
    link.send(messages.Hello(protocol=messages.PROTOCOL))
    os.environ[SCRIPT_VARIABLE] = TAKEN
    code = 0
    try:
        if problem:
            raise problem
        main(link)
    except Stopped:
        link.send(messages.Halted())
    except BaseException as error:
        traceback.print_exc()
        link.report(error)
        code = 1
    leave(code)


def _take_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Private copies, so that nothing which an env prints or reads can touch the messages."""
    orders, reports = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return orders, reports


def _read_task(orders: IO[bytes]) -> Task:
    return Task.of(json.loads(orders.readline()))


def leave(code: int) -> NoReturn:
    """At once: an env's threads must not keep the process alive."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
