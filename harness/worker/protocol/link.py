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
from typing import IO, TYPE_CHECKING, Generic, NoReturn, TypeVar

from harness.errors import HarnessError
from harness.worker.keeper import process_tree, spare
from harness.worker.protocol import messages, rendezvous
from harness.worker.protocol.heartbeat import Heartbeat
from harness.worker.protocol.messages import Order, Report
from harness.worker.protocol.tasks import Task, TrainerTask

# Tells a script's process how to reach the worker that started it.
SCRIPT_VARIABLE = "HARNESS_LINK"
# Its values where there is no way: another process has the link, or the script was not to use harness.job.
TAKEN = "taken"
NOT_EXPECTED = "unexpected"
INTERRUPTED = 130

if TYPE_CHECKING:
    import typing_extensions

    # A plain `Link` is a trainer's. Python's own TypeVar has a default only from 3.13.
    TaskT = typing_extensions.TypeVar("TaskT", bound=Task, covariant=True, default=TrainerTask)
else:
    TaskT = TypeVar("TaskT", bound=Task, covariant=True)


class Stopped(SystemExit):
    """A stop was asked for. It passes a script's `except Exception`, and ends it with no traceback."""

    def __init__(self) -> None:
        super().__init__(INTERRUPTED)


class Link(Generic[TaskT]):
    """Gives the work its task and its orders, and takes its reports.

    This class itself delivers them within the process: there is no keeper, and no sidecar to be had.
    """

    is_supervised = False

    def __init__(self, task: TaskT, scratch: Path, deliver: Callable[[Report], None]) -> None:
        self.task = task
        self.scratch = scratch
        self.send = deliver
        self.heartbeat = Heartbeat(scratch, create=not self.is_supervised)
        self.stop_asked = False
        self.stop_must_wait = False  # for the end of a turn that cannot be saved half done
        self._orders: set[Order] = set()

    def take(self, order: Order) -> bool:
        """Says whether this order has come. Each is taken once."""
        if not self._orders or order not in self._orders:  # The first test spares each step a hash.
            return False
        self._orders.remove(order)
        return True

    def check_stop(self) -> None:
        """Raises Stopped if a stop was asked for and need not wait."""
        if self.stop_asked and not self.stop_must_wait:
            raise Stopped

    def report(self, error: BaseException) -> None:
        """Sends the last word of work that this error has ended."""
        name = type(error).__name__
        if isinstance(error, HarnessError):
            self.send(messages.Failed(error=name, message=str(error)))
        elif name == "BdbQuit":
            self.send(messages.Failed(error=name, message="breakpoint() needs a terminal. Add --debug."))
        else:
            self.send(messages.Crashed(error=name, message=self._describe(error)))

    def _describe(self, error: BaseException) -> str:
        """Returns the error, and where it was raised: in the user's own code, if that was on the way."""
        text = f"{type(error).__name__}: {error!s:.600}"
        frames = traceback.extract_tb(error.__traceback__)
        if not frames:
            return text
        users_folders = (str(self.scratch), self.task.folder)
        users_frames = [frame for frame in frames if frame.filename.startswith(users_folders)]
        frame = (users_frames or frames)[-1]
        return f"{text}, at {Path(frame.filename).name} line {frame.lineno}"


class StreamLink(Link[TaskT]):
    """A link over two streams, which lead to a keeper or to the worker that started a script."""

    is_supervised = True

    def __init__(self, task: TaskT, scratch: Path, orders: IO[bytes], reports: IO[bytes]) -> None:
        super().__init__(task, scratch, self._write)
        self.on_order: Callable[[Order], None] = lambda _: None
        self._input = orders
        self._output = reports
        self._sending = threading.Lock()
        self._pid = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in process_tree.STOP_SIGNALS:
                signal.signal(number, self._on_signal)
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
            for line in self._input:
                order = Order.decode(line)
                if isinstance(order, messages.Stop):
                    self.stop_asked = True
                self._orders.add(order)
                self.on_order(order)
        process_tree.kill_all()  # The keeper is dead, so nothing watches this work.
        os._exit(1)


def run_worker(
    work: Callable[[Link[TaskT]], None],
    task_type: type[TaskT],
    scratch: Path,
    prepare: Callable[[TaskT], bool] | None = None,
) -> NoReturn:
    """Reads the task from the keeper, does the work, reports how it ended, and ends the process.

    `prepare` comes first, and says whether a spare may be forked after it.
    """
    orders, reports = _take_streams()
    task = _read_task(task_type, orders)
    spare_line = spare.take_line()
    faulthandler.enable()

    may_fork = False
    problem: Exception | None = None
    try:
        if prepare:
            may_fork = prepare(task)
    except Exception as error:
        problem = error

    if spare_line:
        with spare_line:
            # Only a spare that has been woken enters the loop. It then forks the next one.
            while may_fork and spare.fork(spare_line, (orders, reports)):
                orders, reports = _take_streams()
                task = _read_task(task_type, orders)

    link = StreamLink(task, scratch, orders, reports)
    os.environ[SCRIPT_VARIABLE] = TAKEN
    exit_code = 0
    try:
        if problem:
            raise problem
        work(link)
    except Stopped:
        link.send(messages.Halted())
    except BaseException as error:
        traceback.print_exc()
        link.report(error)
        exit_code = 1
    leave(exit_code)


def script_address(port: int, token: str, scratch: Path) -> str:
    """Returns the value of SCRIPT_VARIABLE that leads `call_back` to this rendezvous."""
    return f"{port}:{token}:{scratch}"


def call_back(address: str) -> StreamLink[TrainerTask]:
    """Returns the link from a script's process to the worker that started it.

    Raises ConnectionError if an earlier process has taken that link.
    """
    port, token, scratch = address.split(":", 2)
    connection = rendezvous.connect(int(port), token)
    orders = connection.makefile("rb")
    reports = connection.makefile("wb")
    return StreamLink(_read_task(TrainerTask, orders), Path(scratch), orders, reports)


def leave(code: int) -> NoReturn:
    """Ends the process at once, since an env's threads must not keep it alive."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _take_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Returns private copies of the standard streams, so that no env's print or read touches a message."""
    orders = os.fdopen(os.dup(0), "rb")
    reports = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return orders, reports


def _read_task(task_type: type[TaskT], orders: IO[bytes]) -> TaskT:
    return task_type.of(json.loads(orders.readline()))
