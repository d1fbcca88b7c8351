"""The trainer and the probe for `agent=script`: it runs the user's command in the run's work/.

A script that uses harness.job calls back at a rendezvous, and its messages are passed on. Any other is only
watched, and its scalars are read. This module shares the script's cap, so it imports little.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from harness.envs import code
from harness.errors import Refused
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.util import durable
from harness.worker.keeper import process_tree
from harness.worker.protocol import messages, rendezvous
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import (
    NOT_EXPECTED,
    SCRIPT_VARIABLE,
    Link,
    Stopped,
    StreamLink,
    script_address,
)
from harness.worker.roles import script_python
from harness.worker.roles.script_scalars import ScalarWatch

POLL_S = 0.1
LOOK_EVERY_S = 0.5
LAST_REPORTS_S = 2.0
EXITED = "The script has ended."


def main(link: Link) -> None:
    assert isinstance(link, StreamLink)
    folder = RunFolder(Path(link.task.folder))
    with locks.write(folder):
        prepare_work(link, folder)
        try:
            if link.task.config["agent"]["uses_job"]:
                _run_job(link, folder)
            else:
                _run_plain(link, folder)
        except Refused as refusal:  # Our own traceback would pass for the script's output.
            link.report(refusal)


def prepare_work(link: Link, folder: RunFolder) -> None:
    """Makes work/ if there is none, and reports each Python file in it that is no longer the archive's.

    work/ begins as a copy of the archive, so that the script's relative paths hold. It is never reset.
    """
    if not folder.work.exists():
        draft = folder.spare / "work"
        shutil.rmtree(draft, ignore_errors=True)
        with durable.writing(folder.work):
            code.unpack(folder.code, draft, link.task.config["env"])
        for path in draft.rglob("*"):
            if path.is_file():
                durable.sync_file(path)
        durable.rename(draft, folder.work)
    with zipfile.ZipFile(folder.code) as archive:
        for name in archive.namelist():
            if not name.endswith(".py"):
                continue
            path = folder.work / name
            if not path.is_file() or path.read_bytes() != archive.read(name):
                reason = f"work/{name} is no longer what the run was started with."
                link.send(messages.Inexact(step=0, reason=reason))


def announce(link: Link) -> None:
    """Sends what a job says at its start, for a script that has no job."""
    link.send(messages.Setting(setting=script_python.setting(link.task.config)))
    link.send(messages.Restored())


def start(link: Link, folder: RunFolder, address: str) -> subprocess.Popen[bytes]:
    """Starts the user's command, with `address` as its way to this worker."""
    environment = script_python.variables(link.task.config)
    environment["PYTHONFAULTHANDLER"] = "1"
    environment[SCRIPT_VARIABLE] = address
    import_paths = code.import_roots(folder.work)[1:]
    if import_paths:
        if environment.get("PYTHONPATH"):
            import_paths.append(environment["PYTHONPATH"])
        environment["PYTHONPATH"] = os.pathsep.join(import_paths)
    # Without malloc's caches, as our own agents run, a loop of small tensors is some 7% slower.
    environment.pop("GLIBC_TUNABLES", None)
    program, *words = link.task.command
    if Path(program).name == program:  # Windows would look beside our own Python first.
        program = shutil.which(program, path=environment.get("PATH")) or program
    try:
        return subprocess.Popen([program, *words], cwd=folder.work, env=environment)
    except OSError as error:
        remedy = "In Docker, list other programs in env.apt or env.pip."
        if link.task.config["agent"]["image"]:
            remedy = "Any other must be on the PATH of agent.image, which may have python3 and no python."
        raise Refused(
            f"The command {link.task.command[0]} cannot be started: {error.strerror}. A file of your own "
            f"must be in env.code and executable. {remedy}"
        ) from error


def _run_plain(link: Link, folder: RunFolder) -> None:
    """Runs a script that does not use harness.job. Any activity of its processes is a sign of life."""
    announce(link)
    link.heartbeat.beat(Phase.WORKING)  # From here on, a stop gives it time to save.
    scalars = ScalarWatch(link, folder)
    script = start(link, folder, NOT_EXPECTED)
    scalars.start()
    last_activity = None
    is_interrupted = False
    while not _ends_within(script, LOOK_EVERY_S):
        if link.stop_asked and not is_interrupted:
            is_interrupted = True
            _interrupt()
        activity = _activity()
        if activity != last_activity:
            link.heartbeat.beat(Phase.WORKING)
        last_activity = activity

    if is_interrupted:
        while process_tree.living(keep_pid=script.pid):  # A shell may end before the program that it ran.
            time.sleep(POLL_S)
        scalars.finish()
        raise Stopped
    left = process_tree.living()
    if left:
        print(f"The command has ended, and the {len(left)} processes that it left running are ended too.")
        process_tree.kill_all()
    scalars.finish()
    if script.returncode:
        link.send(_crash(script))
    else:
        link.send(messages.Finished(answer={"end_reason": EXITED}))


def _run_job(link: StreamLink, folder: RunFolder) -> None:
    """Runs a script that uses harness.job, and gives the last word for it if it gives none."""
    script_python.require_ours(link.task.config)
    relay = _Relay(link)
    script = start(link, folder, relay.address)
    while not _ends_within(script, POLL_S):
        if link.stop_asked:
            relay.tell(messages.Stop())
    relay.wait_for_last_reports()

    if relay.has_last_word:
        return
    if script.returncode:
        link.send(_crash(script))
        return
    if not relay.has_begun:
        raise Refused(
            "The script ended before it came to run.steps(). If it is not meant to use harness.job, set "
            "agent.uses_job=false."
        )
    if relay.draft:
        from harness.storage.checkpoints import Checkpoints

        Checkpoints(folder).publish(relay.draft.step)
        link.send(replace(relay.draft, draft=False))
    link.send(messages.Finished())


class _Relay:
    """Passes orders to the one process that calls with the token, and its reports back."""

    def __init__(self, link: StreamLink) -> None:
        self._link = link
        self._listener = rendezvous.Listener()
        self.address = script_address(self._listener.port, self._listener.new_token(), link.scratch)
        self.has_begun = False
        self.has_last_word = False
        self.draft: messages.Checkpointed | None = None
        self._connection: socket.socket | None = None  # None until a process has been given the task
        self._sending = threading.Lock()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        link.on_order = self.tell
        self._thread.start()

    def tell(self, order: messages.Order) -> None:
        with self._sending, suppress(OSError):
            if self._connection:
                self._connection.sendall(order.encode())

    def wait_for_last_reports(self) -> None:
        if self._connection:
            self._thread.join(LAST_REPORTS_S)

    def _serve(self) -> None:
        with closing(self._listener):
            self._connection = self._accept()
        with suppress(OSError):
            for line in self._connection.makefile("rb"):
                self._pass_on(messages.Report.decode(line))

    def _accept(self) -> socket.socket:
        """Returns the connection of the first process that shows the token and takes the task."""
        task_line = json.dumps(asdict(self._link.task)).encode() + b"\n"
        while True:
            connection = self._listener.accept()
            try:
                connection.sendall(task_line)
            except OSError:
                connection.close()
            else:
                return connection

    def _pass_on(self, report: messages.Report) -> None:
        if isinstance(report, messages.Restored):
            self.has_begun = True
        if isinstance(report, messages.LastWord):
            self.has_last_word = True
        if isinstance(report, messages.Checkpointed) and report.draft:
            self.draft = report
        else:
            self._link.send(report)


def _ends_within(script: subprocess.Popen[bytes], wait_s: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        script.wait(wait_s)
    return script.returncode is not None


def _crash(script: subprocess.Popen[bytes]) -> messages.Crashed:
    return messages.Crashed(message=process_tree.describe_exit(script.returncode))


def _activity() -> list[object]:
    """Returns a value that changes whenever one of the script's processes runs at all."""
    found: list[object] = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process.pid, process.cpu_times(), process.num_ctx_switches()]
    return found


def _interrupt() -> None:
    """Sends SIGTERM to each process that handles it. Any other gets Ctrl-C, where Python code often saves."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if process.name() == "tee":  # Its end would break the pipe of a script that is saving.
                continue
            if sys.platform == "linux" and not _handles(process, signal.SIGTERM):
                process.send_signal(signal.SIGINT)
            else:
                process.send_signal(signal.SIGTERM)


def _handles(process: psutil.Process, signal_number: int) -> bool:
    status = Path(f"/proc/{process.pid}/status").read_text()
    (mask,) = re.findall(r"SigCgt:\s*(\w+)", status)
    return bool(int(mask, 16) & (1 << (signal_number - 1)))
