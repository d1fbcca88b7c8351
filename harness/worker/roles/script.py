"""The trainer and the probe for `agent=script`: it runs the user's command in the run's work/.

A script that uses harness.job calls back on loopback, and its messages are passed on. Any other is only
watched. This module shares the script's cap, so it imports little.
"""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from harness.envs import code
from harness.errors import Refused
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.util import durable
from harness.worker import provenance
from harness.worker.keeper import process_tree
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import NOT_EXPECTED, SCRIPT_VARIABLE, Link, Stopped, StreamLink, run_worker

POLL_S = 0.1
LOOK_EVERY_S = 0.5
EXITED = "The script has ended."


def main(link: Link) -> None:
    assert isinstance(link, StreamLink)
    with locks.write(folder := RunFolder(Path(link.task.folder))):
        prepare_work(link, folder)
        try:
            (_run_job if link.task.config["agent"]["uses_job"] else _run_plain)(link, folder)
        except Refused as refusal:  # Our own traceback would pass for the script's output.
            link.report(refusal)


def prepare_work(link: Link, folder: RunFolder) -> None:
    """work/ begins as a copy of the snapshot, so that the script's relative paths hold. It is never reset."""
    if not folder.work.exists():
        shutil.rmtree(draft := folder.spare / "work", ignore_errors=True)
        with durable.writing(folder.work):
            code.unpack(folder.code, draft, link.task.config["env"])
        for path in draft.rglob("*"):
            if path.is_file():
                durable.sync_file(path)
        durable.rename(draft, folder.work)
    with zipfile.ZipFile(folder.code) as snapshot:
        for name in filter(re.compile(r".*\.py$").match, snapshot.namelist()):
            if not (path := folder.work / name).is_file() or path.read_bytes() != snapshot.read(name):
                reason = f"work/{name} is no longer what the run was started with."
                link.send(messages.Inexact(step=0, reason=reason))


def announce(link: Link) -> None:
    """What a job says at its start, for a script that has none."""
    link.send(messages.Setting(setting=provenance.setting(link.task.config["train"]["threads"])))
    link.send(messages.Restored())


def start(link: Link, folder: RunFolder, address: str) -> subprocess.Popen[bytes]:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"PATH": path, "PYTHONFAULTHANDLER": "1", SCRIPT_VARIABLE: address}
    if inner := code.import_roots(folder.work)[1:]:
        environment["PYTHONPATH"] = os.pathsep.join([*inner, *filter(None, [os.environ.get("PYTHONPATH")])])
    # Without malloc's caches, as our own agents run, a loop of small tensors is some 7% slower.
    environment.pop("GLIBC_TUNABLES", None)
    try:
        return subprocess.Popen(link.task.command, cwd=folder.work, env=environment)
    except OSError as error:
        raise Refused(
            f"The command {link.task.command[0]} cannot be started: {error.strerror}. A file of your own "
            "must be in env.code and executable. In Docker, list other programs in env.apt or env.pip."
        ) from error


def _run_plain(link: Link, folder: RunFolder) -> None:
    announce(link)
    link.heartbeat.beat(Phase.WORKING)  # From here on, a stop gives it time to save.
    script, activity, is_told = start(link, folder, NOT_EXPECTED), None, False
    while not _ends_within(script, LOOK_EVERY_S):
        if link.stop_asked and not is_told:
            is_told = True
            _interrupt()
        if activity != (activity := _activity()):
            link.heartbeat.beat(Phase.WORKING)
    if is_told:
        while process_tree.living(keep_pid=script.pid):  # A shell may end before the program that it ran.
            time.sleep(POLL_S)
        raise Stopped
    if left := process_tree.living():
        print(f"The command has ended, and the {len(left)} processes that it left running are ended too.")
    link.send(_crash(script) if script.returncode else messages.Finished(answer={"end_reason": EXITED}))


def _run_job(link: StreamLink, folder: RunFolder) -> None:
    relay = _Relay(link)
    script = start(link, folder, f"{relay.port}:{relay.token}:{link.scratch}")
    while not _ends_within(script, POLL_S):
        if link.stop_asked:
            relay.tell(messages.Stop())
    relay.thread.join(2 * relay.has_joined)
    if relay.has_last_word:
        return
    if script.returncode:
        link.send(_crash(script))
    elif not relay.has_begun:
        raise Refused(
            "The script ended before it came to run.steps(). If it is not meant to use harness.job, set "
            "agent.uses_job=false."
        )
    else:
        if relay.draft:
            from harness.storage.checkpoints import Checkpoints

            Checkpoints(folder).publish(relay.draft.step)
            link.send(replace(relay.draft, draft=False))
        link.send(messages.Finished())


class _Relay:
    """Passes orders to the one process that calls with the token, and its reports back."""

    def __init__(self, link: StreamLink) -> None:
        self._link, self._listener = link, socket.create_server(("127.0.0.1", 0))
        self.port, self.token = self._listener.getsockname()[1], secrets.token_hex(16)
        self.has_joined = self.has_begun = self.has_last_word = False
        self.draft: messages.Checkpointed | None = None
        self._sending = threading.Lock()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        link.on_order = self.tell
        self.thread.start()

    def tell(self, order: messages.Order) -> None:
        with self._sending, suppress(OSError):
            if self.has_joined:
                self._connection.sendall(order.encode())

    def _serve(self) -> None:
        with self._listener:
            while not self.has_joined:
                self._accept()
        with suppress(OSError):
            for line in self._reports:
                self._pass_on(messages.Report.decode(line))

    def _accept(self) -> None:
        self._connection, _ = self._listener.accept()
        self._connection.settimeout(2)
        self._reports = self._connection.makefile("rb")
        with suppress(OSError):
            if secrets.compare_digest(self._reports.readline(100).strip(), self.token.encode()):
                self._connection.settimeout(None)
                self._connection.sendall(json.dumps(asdict(self._link.task)).encode() + b"\n")
                self.has_joined = True

    def _pass_on(self, report: messages.Report) -> None:
        self.has_begun |= isinstance(report, messages.Restored)
        self.has_last_word |= isinstance(report, messages.LastWord)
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
    """It changes whenever one of the script's processes runs at all."""
    found: list[object] = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process.pid, process.cpu_times(), process.num_ctx_switches()]
    return found


def _interrupt() -> None:
    """SIGTERM for a process that handles it. Any other gets Ctrl-C, which Python code often saves at."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            number = signal.SIGTERM
            if sys.platform == "linux":
                (caught,) = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
                number = number if int(caught, 16) >> (number - 1) & 1 else signal.SIGINT
            if process.name() != "tee":  # Its end would break the pipe of a script that is saving.
                process.send_signal(number)


if __name__ == "__main__":
    run_worker(main)
