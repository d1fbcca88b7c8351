"""Starts a sender for each tracker, beside a live run or for past ones, and tells the user how it fares."""

import importlib.util
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.config.schema import TrackConfig
from harness.errors import HarnessError, Refused
from harness.host.trackers.sender import RETRY_S, Order, Report
from harness.storage import record
from harness.storage.folder import RunFolder
from harness.util.assets import PACKAGE_DIR
from harness.worker.keeper.process_tree import describe_exit

NAMES = {"mlflow": "MLflow", "wandb": "W&B"}
PACKAGES = {"mlflow": "mlflow-skinny", "wandb": "wandb"}
# For the last points. A stop must be quick, since Slurm may be about to end the job.
AFTER_THE_END_S = 60.0
AFTER_A_STOP_S = 5.0
# Both libraries would report to their makers. Retries are ours, since we first ask what has arrived.
VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "OPENBLAS_NUM_THREADS": "1",
}

Say = Callable[[str], None]


def require_installed(settings: TrackConfig) -> None:
    for kind in settings.kinds:
        if not importlib.util.find_spec(kind):
            installer = "uv pip" if importlib.util.find_spec("uv") else "pip"
            command = f"{shlex.quote(sys.executable)} -m {installer} install {PACKAGES[kind]}"
            raise Refused(f"track.{kind} needs the harness's extra `{kind}`. Install it with: {command}")


@contextmanager
def followed(folder: RunFolder, settings: TrackConfig, say: Say) -> Iterator[None]:
    """Sends a live run to its trackers during the block, and waits a while afterwards for the last points."""
    senders = [
        _Sender(Order(kind=kind, settings=settings, runs=[folder.path], linger_s=AFTER_THE_END_S), say)
        for kind in settings.kinds
    ]
    patience_s = 0.0
    try:
        yield
        with suppress(HarnessError):
            was_stopped = bool(senders) and record.read(folder).state == "stopped"
            patience_s = AFTER_A_STOP_S if was_stopped else AFTER_THE_END_S
    finally:
        for sender in senders:
            sender.let_go()
        give_up = time.monotonic() + patience_s
        for kind, sender in zip(settings.kinds, senders, strict=True):
            problem = sender.wait(max(0, give_up - time.monotonic()))[folder.path]
            if problem:
                again = f"python -m harness track {shlex.quote(str(folder.path))}"
                say(f"Warning: {NAMES[kind]} may lack some points ({problem}). To send them: {again}")


def send(folders: Sequence[RunFolder], settings: TrackConfig, kind: str) -> dict[Path, str | None]:
    """Sends past runs to one tracker, and returns what went wrong for each, or None."""
    sender = _Sender(Order(kind=kind, settings=settings, runs=[each.path for each in folders]), None)
    sender.let_go()
    return sender.wait(None)


class _Sender:
    """Keeps one sending process running, and starts it again if it dies."""

    def __init__(self, order: Order, say: Say | None) -> None:
        self._order = order
        self._say = say
        self._is_let_go = threading.Event()
        self._lock = threading.Lock()
        self._problems: dict[Path, str | None] = dict.fromkeys(order.runs, "it did not answer in time")
        self._is_down = False
        self._is_over = False
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self._thread.start()

    def let_go(self) -> None:
        """Tells the process to send what is left, and then to end."""
        with self._lock, suppress(OSError):
            self._is_let_go.set()
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def wait(self, patience_s: float | None) -> dict[Path, str | None]:
        """Waits for the process, kills it if it takes longer, and returns each run's problem, or None."""
        try:
            self._thread.join(patience_s)
        finally:
            with self._lock, suppress(psutil.Error):
                self._is_over = True
                if self._process and self._process.poll() is None:
                    own = psutil.Process(self._process.pid)
                    for each in (*own.children(recursive=True), own):
                        each.kill()
        return dict(self._problems)

    def _keep_up(self) -> None:
        while True:
            is_last = self._is_let_go.is_set()
            try:
                code = self._run_once()
            except OSError as error:
                self._hear_all(f"its sender cannot be started: {error}")
                code = 1
            if not code or is_last or self._is_over:
                return
            self._is_let_go.wait(RETRY_S)

    def _run_once(self) -> int:
        paths = filter(None, [str(PACKAGE_DIR.parent), os.environ.get("PYTHONPATH")])
        with self._lock:
            if self._is_over:
                return 0
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "harness.host.trackers.sender"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=VARIABLES | os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,
            )
            assert process.stdin
            assert process.stdout
            process.stdin.write(self._order.model_dump_json().encode() + b"\n")
            if self._is_let_go.is_set():
                process.stdin.close()
            else:
                process.stdin.flush()
        with process:
            for line in process.stdout:
                self._hear(Report.model_validate_json(line))
        if process.returncode and not self._is_over:
            self._hear_all(f"its sender ended with {describe_exit(process.returncode)}")
        return process.returncode

    def _hear_all(self, problem: str) -> None:
        unfinished = [path for path, known in self._problems.items() if known]
        for path in unfinished:
            self._hear(Report(run=path, problem=problem))

    def _hear(self, report: Report) -> None:
        if report.is_complete or report.problem:
            self._problems[report.run] = report.problem
        was_down = self._is_down
        self._is_down = bool(report.problem)
        name = NAMES[self._order.kind]
        if self._say and was_down != self._is_down and not self._is_let_go.is_set():
            if report.problem:
                self._say(
                    f"Warning: nothing reaches {name} ({report.problem}). "
                    "Training goes on, and it will catch up."
                )
            else:
                self._say(f"{name} answers again.")
