"""The first process of a container or local group. It outlives the work, to say how that ended.

The first line of input is the launch, and orders follow. Out go the work's own reports, its output, regular
vitals, and one report of its exit. If the work has left a spare, another launch may follow that.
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
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from harness.worker.keeper import memory, process_tree, shm_files, spare
from harness.worker.keeper.memory import Pressure
from harness.worker.keeper.spare import Spares, Woken
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Heartbeat, Phase
from harness.worker.protocol.messages import Order, Report

HEARTBEAT_S = 0.2
COUNT_S = 0.5  # between two searches for new processes, which read all of /proc
# On a slow machine, or one with thousands of processes, a look is followed by a rest this many times as long.
REST_AFTER_COUNT, REST_AFTER_READING = 20, 10
MAX_SAVE_S = 600.0
MAX_BACKLOG, MAX_WAIT_S = 2000, 1.0
ENTRY_POINT = "harness.worker.main"
# What these roles leave in /dev/shm may be a result, or belong to the runs of a sweep.
KEEP_THEIR_SHM_FILES = ("script", "dispatcher")
STACKS_S, ALL_STACKS_S, SETTLING_S = 0.3, 1.5, 3.0


class Keeper:
    def __init__(self, launch: messages.Launch) -> None:
        self._scratch = Path(launch.scratch)
        in_memory = [self._scratch.parent, Path("/dev/shm")] if launch.is_contained else []
        self._spares = Spares(in_memory) if launch.wants_spare and sys.platform == "linux" else None
        self._scratch.mkdir(exist_ok=True)
        self._cgroup = memory.Cgroup.own() if launch.enforced else None
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()  # None only ends a wait.
        process_tree.adopt_orphans()
        self._begin(launch, self._start)

    def run(self) -> None:
        for name in process_tree.STOP_SIGNALS:
            signal.signal(name, lambda *_: self._orders.put(messages.Stop()))
        _thread(self._read_orders)
        sender = _thread(self._send)
        try:
            while self._follow() and self._spares and (launch := self._next_launch()):
                self._begin(launch, self._spares.wake)
        finally:
            process_tree.kill_all()
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._outbox.put(None)
        sender.join(60)

    def _begin(self, launch: messages.Launch, start: Callable[[], "subprocess.Popen[bytes] | Woken"]) -> None:
        self._launch = launch
        self._heartbeat = Heartbeat(self._scratch, create=True)
        self._pressure = Pressure(launch.cap_bytes, launch.enforced)
        self._stop_since: float | None = None
        self._beats, self._alive_at, self._was_killed, self._is_talking = 0, 0.0, False, True
        shares_shm = sys.platform == "linux" and not launch.is_contained
        is_watched = shares_shm and launch.role not in KEEP_THEIR_SHM_FILES
        self._shm = shm_files.Watch(self._scratch) if is_watched else None
        self._job, self._settles_at = start(), 0.0
        with suppress(OSError):  # The kernel should pick the job, and leave the keeper to report it.
            Path(f"/proc/{self._job.pid}/oom_score_adj").write_text("1000")
        self._tell_job(json.dumps(launch.task).encode() + b"\n")

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-P", "-m", ENTRY_POINT, self._launch.role, str(self._scratch)]
        options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | self._launch.variables
        if self._shm and self._launch.role == "sidecar":
            environment[shm_files.NOTES_VARIABLE] = str(self._scratch)
        if self._spares:
            line = self._spares.far_end.fileno()
            options["pass_fds"] = [line]
            environment[spare.VARIABLE] = str(line)
        return subprocess.Popen(command, cwd=self._scratch, env=environment, **options)

    def _follow(self) -> bool:
        """One job, to the report of its exit. Says whether a spare is ready to take its place."""
        relays = [_thread(self._relay_messages, self._job.stdout), _thread(self._relay_log, self._job.stderr)]
        out_of_memory = self._watch()
        ended_by_itself = self._job.poll() is not None and not (
            out_of_memory or self._stop_since or self._was_killed
        )
        spares = self._spares if ended_by_itself else None
        if self._shm:
            self._shm.look(process_tree.living(keep_pid=self._job.pid))
        process_tree.kill_all(keep_pid=self._job.pid, spare_pid=spares.pid if spares else 0)
        shm_files.remove(self._scratch)
        for relay in relays:
            relay.join(2)
        is_clean = _empty(self._scratch) and not any(relay.is_alive() for relay in relays)
        has_spare = bool(spares and is_clean and spares.is_ready())
        code, vitals = self._job.wait(), self._vitals(0)
        self._outbox.put(
            messages.Exited(code=code, oom=out_of_memory, has_spare=has_spare, **vitals).encode()
        )
        return has_spare

    def _next_launch(self) -> messages.Launch | None:
        """Passes over orders that were meant for the job that has ended."""
        while not isinstance(order := self._orders.get(), messages.Launch):
            if isinstance(order, messages.Stop | messages.Kill):
                return None
        return order

    def _watch(self) -> bool:
        """Returns when the job has ended or must end, and says whether memory was the cause."""
        processes, spikes, heartbeat_due, count_due = [], memory.Spikes(), 0.0, 0.0
        counted_spare_pid = 0
        costs_s = deque([0.0], maxlen=3)  # of the last readings, of which one now and then is slow
        while True:
            now, ended = time.monotonic(), self._job.poll() is not None
            # A short probe could end between two searches, and the plan would then lack its spare's memory.
            spare_pid = self._spares.pid if self._spares else 0
            if now >= count_due or spare_pid != counted_spare_pid:
                counted_spare_pid = spare_pid
                began_s = time.thread_time()
                processes = [psutil.Process(), *process_tree.living(keep_pid=self._job.pid)]
                if self._shm:
                    self._shm.look(processes[1:])
                count_due = now + max(COUNT_S, REST_AFTER_COUNT * (time.thread_time() - began_s))
            began_s = time.thread_time()
            reading, spike_bytes = spikes.around(partial(self._read, processes, now), processes[1:])
            verdict = self._pressure.judge(reading, now, spike_bytes)
            if ended or verdict == "oom" or self._stop_overdue(now):
                return verdict == "oom"
            if verdict == "checkpoint":
                self._tell_job(messages.SaveNow().encode())
            if now >= heartbeat_due:
                self._offer(messages.Vitals(**self._vitals(reading.used_bytes)))
                heartbeat_due = now + HEARTBEAT_S
            may_rest = self._pressure.is_calm and self._is_talking and not self._launch.task.get("probe")
            costs_s.append(time.thread_time() - began_s)
            rest_s = min(HEARTBEAT_S, max(self._launch.sample_s, REST_AFTER_READING * min(costs_s)))
            try:
                order = self._orders.get(timeout=HEARTBEAT_S if may_rest else rest_s)
            except queue.Empty:
                continue
            if order is None:
                continue
            if isinstance(order, messages.Kill):
                self._was_killed = True  # The spare may be dying too, and still look ready.
                if order.show_stacks:
                    idle = self._spares.pid if self._spares else 0
                    _show_stacks([each for each in process_tree.living(self._job.pid) if each.pid != idle])
                return False
            self._obey(order)

    def _read(self, processes: list[psutil.Process], now: float) -> memory.Reading:
        return self._cgroup.read() if self._cgroup else memory.read_processes(processes, self._settled(now))

    def _settled(self, now: float) -> tuple[int, ...]:
        """None in a probe, or in a trainer's first seconds of work, when it copies pages from its spare."""
        if self._heartbeat.read()["phase"] in (Phase.STARTING, Phase.ENV_START):
            self._settles_at = now + SETTLING_S
        is_settled = now >= self._settles_at and not self._launch.task.get("probe")
        return (os.getpid(), self._job.pid, self._spares.pid) if self._spares and is_settled else ()

    def _obey(self, order: Order) -> None:
        if isinstance(order, messages.SetCap):
            self._pressure.cap_bytes = order.cap_bytes
            return
        if isinstance(order, messages.Stop):
            self._stop_since = self._stop_since or time.monotonic()
            self._offer(messages.Stopping())
        self._tell_job(order.encode())

    def _stop_overdue(self, now: float) -> bool:
        if self._stop_since is None:
            return False
        graces: dict[int, float] = {Phase.STARTING: 0, Phase.ENV_START: 1}
        graces |= dict.fromkeys((Phase.SAVING, Phase.ITERATING), MAX_SAVE_S)
        position = self._heartbeat.read()
        if position["beats"] != self._beats:
            self._beats, self._alive_at = position["beats"], now
        grace_s, waited_s = graces.get(position["phase"], self._launch.grace_s), now - self._stop_since
        is_working = position["phase"] not in graces and now - self._alive_at < grace_s
        return waited_s >= max(grace_s, self._launch.turn_grace_s * is_working)

    def _vitals(self, used_bytes: int) -> dict[str, int]:
        sizes = {"used_bytes": used_bytes, "peak_bytes": self._pressure.peak_bytes}
        return sizes | self._heartbeat.read()

    def _tell_job(self, line: bytes) -> None:
        assert self._job.stdin
        with suppress(OSError):
            self._job.stdin.write(line)
            self._job.stdin.flush()

    def _offer(self, message: Report) -> None:
        """Dropped if the supervisor is not reading, which must neither block the watch nor fill memory."""
        if self._outbox.qsize() < MAX_BACKLOG:
            self._outbox.put(message.encode())

    def _read_orders(self) -> None:
        with suppress(OSError, ValueError):
            for line in sys.stdin.buffer:
                self._orders.put(Order.decode(line))
        self._orders.put(messages.Stop())

    def _relay_messages(self, stream: IO[bytes]) -> None:
        for line in stream:
            if line.endswith(b"\n"):
                self._outbox.put(line)
        self._is_talking = False
        self._orders.put(None)

    def _relay_log(self, stream: IO[bytes]) -> None:
        """A burst of output waits for a supervisor that reads. One that has stopped is not waited for."""
        is_read = True
        while line := stream.readline(2000):
            give_up = time.monotonic() + is_read * MAX_WAIT_S
            while not (is_read := self._outbox.qsize() < MAX_BACKLOG // 2) and time.monotonic() < give_up:
                time.sleep(0.01)
            self._offer(messages.Output(text=line.decode(errors="replace").rstrip()))

    def _send(self) -> None:
        with suppress(OSError):
            while line := self._outbox.get():
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()


def _empty(folder: Path) -> bool:
    """The folder itself stays, since a spare works in it."""
    with suppress(OSError):
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        return True
    return False


def _show_stacks(processes: list[psutil.Process]) -> None:
    """Python's fault handler prints where each thread stands when its process is aborted.

    They share one pipe, so they take turns. The others are held still, or they would react to the first end.
    """
    if sys.platform != "linux":
        return
    for process in processes:
        with suppress(psutil.Error):
            process.suspend()
    last_moment = time.monotonic() + ALL_STACKS_S
    for process in processes:
        with suppress(psutil.Error):
            process.rlimit(psutil.RLIMIT_CORE, (0, 0))
            process.send_signal(signal.SIGABRT)
            process.resume()
            turn_end = min(last_moment, time.monotonic() + STACKS_S)
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < turn_end:
                time.sleep(0.002)
    time.sleep(STACKS_S)


def _thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


if __name__ == "__main__":
    process_tree.release_stop_signals()  # A sweep's Ray passes them on blocked.
    if first_line := sys.stdin.buffer.readline():
        Keeper(messages.Launch.of(json.loads(first_line))).run()
    os._exit(0)  # A thread is still reading the lifeline.
