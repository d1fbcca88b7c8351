"""The first process of a container or local group. It outlives its job, to say how that ended.

The first line of input is the launch. After it come `stop`, `kill` and `cap` for the keeper, and anything
else for the job. Out go the job's own messages, its output as `log`, a regular `pulse`, and one `exit`.
"""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from harness.worker import family, memory
from harness.worker.pressure import Pressure
from harness.worker.pulse import Phase, Pulse

PULSE_S = 0.2
COUNT_S = 0.5  # between two searches for new processes, which read all of /proc
MAX_SAVE_S = 600.0
MAX_BACKLOG = 2000


class Keeper:
    def __init__(self, launch: dict[str, Any]) -> None:
        self._launch = launch
        self._scratch = Path(launch["scratch"])
        self._scratch.mkdir(exist_ok=True)
        self._pulse = Pulse(self._scratch, create=True)
        self._pressure = Pressure(launch["cap_bytes"], launch["enforced"])
        self._cgroup = memory.Cgroup.at() if launch["enforced"] else None
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self._orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._stop_since: float | None = None
        family.adopt_orphans()
        pipe = subprocess.PIPE
        command = [sys.executable, "-P", "-m", launch["module"], str(self._scratch)]
        self._job = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=self._scratch)
        with suppress(OSError):  # The kernel should pick the job, and leave the keeper to report it.
            Path(f"/proc/{self._job.pid}/oom_score_adj").write_text("1000")
        self._tell_job(launch["job"])

    def run(self) -> None:
        for name in (signal.SIGTERM, signal.SIGINT):
            signal.signal(name, lambda *_: self._orders.put({"kind": "stop"}))
        _thread(self._read_orders)
        sender = _thread(self._send)
        relays = [_thread(self._relay_messages, self._job.stdout), _thread(self._relay_log, self._job.stderr)]
        try:
            out_of_memory = self._watch()
        finally:
            family.kill_all(keep_pid=self._job.pid)
            shutil.rmtree(self._scratch, ignore_errors=True)
        for relay in relays:
            relay.join(2)
        ending = {"kind": "exit", "code": self._job.wait(), "oom": out_of_memory}
        self._outbox.put(_line(self._status(0) | ending))
        self._outbox.put(None)
        sender.join(60)

    def _watch(self) -> bool:
        """Returns when the job has ended or must end, and says whether memory was the cause."""
        processes, spikes, pulse_due, count_due = [], memory.Spikes(), 0.0, 0.0
        while True:
            now, ended = time.monotonic(), self._job.poll() is not None
            if now >= count_due:
                processes = [psutil.Process(), *family.living(keep_pid=self._job.pid)]
                count_due = now + COUNT_S
            reading = self._cgroup.read() if self._cgroup else memory.read_processes(processes)
            verdict = self._pressure.judge(reading, now, spikes.since_last(processes[1:]))
            if ended or verdict == "oom" or self._stop_overdue(now):
                return verdict == "oom"
            if verdict == "checkpoint":
                self._tell_job({"kind": "checkpoint"})
            if now >= pulse_due:
                self._offer(self._status(reading.used_bytes))
                pulse_due = now + PULSE_S
            try:
                order = self._orders.get(timeout=self._launch["sample_s"])
            except queue.Empty:
                continue
            if order["kind"] == "kill":
                return False
            self._obey(order)

    def _obey(self, order: dict[str, Any]) -> None:
        if order["kind"] == "cap":
            self._pressure.cap_bytes = order["cap_bytes"]
            return
        if order["kind"] == "stop":
            self._stop_since = self._stop_since or time.monotonic()
            self._offer({"kind": "stopping"})
        self._tell_job(order)

    def _stop_overdue(self, now: float) -> bool:
        if self._stop_since is None:
            return False
        graces: dict[int, float] = {Phase.STARTING: 0, Phase.ENV_START: 1}
        graces |= dict.fromkeys((Phase.SAVING, Phase.ITERATING), MAX_SAVE_S)
        return now - self._stop_since >= graces.get(self._pulse.read()["phase"], self._launch["grace_s"])

    def _status(self, used_bytes: int) -> dict[str, Any]:
        sizes = {"used_bytes": used_bytes, "peak_bytes": self._pressure.peak_bytes}
        return {"kind": "pulse", **sizes, **self._pulse.read()}

    def _tell_job(self, message: dict[str, Any]) -> None:
        assert self._job.stdin
        with suppress(OSError):
            self._job.stdin.write(_line(message))
            self._job.stdin.flush()

    def _offer(self, message: dict[str, Any]) -> None:
        """Dropped if the supervisor is not reading, which must neither block the watch nor fill memory."""
        if self._outbox.qsize() < MAX_BACKLOG:
            self._outbox.put(_line(message))

    def _read_orders(self) -> None:
        with suppress(OSError, ValueError):
            for line in sys.stdin.buffer:
                self._orders.put(json.loads(line))
        self._orders.put({"kind": "stop"})

    def _relay_messages(self, stream: IO[bytes]) -> None:
        for line in stream:
            if line.endswith(b"\n"):
                self._outbox.put(line)

    def _relay_log(self, stream: IO[bytes]) -> None:
        while line := stream.readline(2000):
            self._offer({"kind": "log", "text": line.decode(errors="replace").rstrip()})

    def _send(self) -> None:
        with suppress(OSError):
            while line := self._outbox.get():
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


if __name__ == "__main__":
    if first_line := sys.stdin.buffer.readline():
        Keeper(json.loads(first_line)).run()
    os._exit(0)  # A thread is still reading the lifeline.
