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
from harness.worker.keeper.pressure import Pressure
from harness.worker.keeper.spare import Spares, Woken
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Heartbeat, Phase
from harness.worker.protocol.messages import Launch, Order, Report

ENTRY_POINT = "harness.worker.main"
# What these roles leave in /dev/shm may be a result, or belong to the runs of a sweep.
KEEP_THEIR_SHM_FILES = ("script", "dispatcher")

VITALS_S = 0.2  # between two reports of the work's vitals
SEARCH_S = 0.5  # between two searches for new processes, which read all of /proc
# On a slow machine, or one with thousands of processes, a look is followed by a rest this many times as long.
REST_AFTER_SEARCH = 20
REST_AFTER_READING = 10
SETTLING_S = 3.0
MAX_SAVE_S = 600.0
# From a stop to a kill, in the phases where the launch has no say.
GRACES_S: dict[int, float] = {
    Phase.STARTING: 0,
    Phase.ENV_START: 1,
    Phase.SAVING: MAX_SAVE_S,
    Phase.ITERATING: MAX_SAVE_S,
}
MAX_BACKLOG = 2000  # of lines that the supervisor has not read
MAX_WAIT_S = 1.0  # for the supervisor to read
# The time for one hung process to print its stacks, and for all of them.
STACKS_S = 0.3
ALL_STACKS_S = 1.5


class Keeper:
    def __init__(self, launch: Launch) -> None:
        self._scratch = Path(launch.scratch)
        self._spares: Spares | None = None
        if launch.wants_spare and sys.platform == "linux":
            in_memory = [self._scratch.parent, Path("/dev/shm")] if launch.is_contained else []
            self._spares = Spares(in_memory)
        self._scratch.mkdir(exist_ok=True)
        self._cgroup = memory.Cgroup.own() if launch.enforced else None
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()  # None only ends a wait.
        process_tree.adopt_orphans()
        self._begin(launch, self._start)

    def run(self) -> None:
        for number in process_tree.STOP_SIGNALS:
            signal.signal(number, lambda *_: self._orders.put(messages.Stop()))
        _start_thread(self._read_orders)
        sender = _start_thread(self._send)
        try:
            while self._follow():
                launch = self._next_launch()
                if not launch:
                    break
                assert self._spares
                self._begin(launch, self._spares.wake)
        finally:
            process_tree.kill_all()
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._outbox.put(None)
        sender.join(60)

    @property
    def _spare_pid(self) -> int:
        return self._spares.pid if self._spares else 0

    def _begin(self, launch: Launch, start: Callable[[], "subprocess.Popen[bytes] | Woken"]) -> None:
        """Starts the work of one launch, in a new process or in the spare, and gives it its task."""
        self._launch = launch
        self._is_probe = bool(launch.task.get("probe"))
        self._heartbeat = Heartbeat(self._scratch, create=True)
        self._pressure = Pressure(launch.cap_bytes, launch.enforced)
        self._stop_since: float | None = None
        self._beats = 0
        self._alive_at = 0.0
        self._settles_at = 0.0
        self._was_killed = False
        self._is_talking = True
        shares_shm = sys.platform == "linux" and not launch.is_contained
        is_watched = shares_shm and launch.role not in KEEP_THEIR_SHM_FILES
        self._shm = shm_files.Watch(self._scratch) if is_watched else None

        self._work = start()
        with suppress(OSError):  # The kernel should pick the work, and leave the keeper to report it.
            Path(f"/proc/{self._work.pid}/oom_score_adj").write_text("1000")
        self._tell_work(json.dumps(launch.task).encode() + b"\n")

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = os.environ | self._launch.variables
        if self._shm and self._launch.role == "sidecar":
            environment[shm_files.NOTES_VARIABLE] = str(self._scratch)
        descriptors = []
        if self._spares:
            descriptors.append(self._spares.far_end.fileno())
            environment[spare.VARIABLE] = str(descriptors[0])
        return subprocess.Popen(
            [sys.executable, "-P", "-m", ENTRY_POINT, self._launch.role, str(self._scratch)],
            cwd=self._scratch,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
        )

    def _follow(self) -> bool:
        """Follows the work to the report of its exit, and says whether a spare is ready to take its place."""
        relays = [
            _start_thread(self._relay_messages, self._work.stdout),
            _start_thread(self._relay_log, self._work.stderr),
        ]
        out_of_memory = self._watch()

        was_ended = out_of_memory or self._stop_since or self._was_killed
        ended_by_itself = self._work.poll() is not None and not was_ended
        spares = self._spares if ended_by_itself else None
        if self._shm:
            self._shm.look(process_tree.living(keep_pid=self._work.pid))
        process_tree.kill_all(keep_pid=self._work.pid, spare_pid=spares.pid if spares else 0)
        shm_files.remove(self._scratch)
        for relay in relays:
            relay.join(2)
        is_clean = _empty(self._scratch) and not any(relay.is_alive() for relay in relays)
        has_spare = bool(spares and is_clean and spares.is_ready())

        code = self._work.wait()
        exited = messages.Exited(code=code, oom=out_of_memory, has_spare=has_spare, **self._vitals(0))
        self._outbox.put(exited.encode())
        return has_spare

    def _next_launch(self) -> Launch | None:
        """Waits for a launch, or returns None at an order to end. Other orders were for the work before."""
        while True:
            order = self._orders.get()
            if isinstance(order, Launch):
                return order
            if isinstance(order, messages.Stop | messages.Kill):
                return None

    def _watch(self) -> bool:
        """Returns when the work has ended or must end, and says whether memory was the cause."""
        processes: list[psutil.Process] = []
        spikes = memory.Spikes()
        vitals_due = 0.0
        search_due = 0.0
        counted_spare_pid = 0
        costs_s = deque([0.0], maxlen=3)  # of the last readings, of which one now and then is slow
        while True:
            now = time.monotonic()
            has_ended = self._work.poll() is not None

            # A short probe could end between two searches, and the plan would then lack its spare's memory.
            spare_pid = self._spare_pid
            if now >= search_due or spare_pid != counted_spare_pid:
                counted_spare_pid = spare_pid
                began_s = time.thread_time()
                processes = [psutil.Process(), *process_tree.living(keep_pid=self._work.pid)]
                if self._shm:
                    self._shm.look(processes[1:])
                search_due = now + max(SEARCH_S, REST_AFTER_SEARCH * (time.thread_time() - began_s))

            began_s = time.thread_time()
            reading, spike_bytes = spikes.around(partial(self._read, processes, now), processes[1:])
            verdict = self._pressure.judge(reading, now, spike_bytes)
            if has_ended or verdict == "oom" or self._is_stop_overdue(now):
                return verdict == "oom"
            if verdict == "checkpoint":
                self._tell_work(messages.SaveNow().encode())
            if now >= vitals_due:
                self._offer(messages.Vitals(**self._vitals(reading.used_bytes)))
                vitals_due = now + VITALS_S
            costs_s.append(time.thread_time() - began_s)

            order = self._rest(reading_s=min(costs_s))
            if isinstance(order, messages.Kill):
                self._was_killed = True  # The spare may be dying too, and still look ready.
                if order.show_stacks:
                    living = process_tree.living(keep_pid=self._work.pid)
                    _show_stacks([process for process in living if process.pid != self._spare_pid])
                return False
            if order:
                self._obey(order)

    def _rest(self, reading_s: float) -> Order | None:
        """Waits until the next reading is due, or returns an order that comes before."""
        if self._pressure.is_calm and self._is_talking and not self._is_probe:
            rest_s = VITALS_S
        else:
            rest_s = min(VITALS_S, max(self._launch.sample_s, REST_AFTER_READING * reading_s))
        try:
            return self._orders.get(timeout=rest_s)
        except queue.Empty:
            return None

    def _read(self, processes: list[psutil.Process], now: float) -> memory.Reading:
        if self._cgroup:
            return self._cgroup.read()
        return memory.read_processes(processes, self._settled_pids(now))

    def _settled_pids(self, now: float) -> tuple[int, ...]:
        """Returns the processes whose common pages now seldom change.

        There are none in a probe, or in a trainer's first seconds, when it copies pages from its spare.
        """
        if self._heartbeat.read()["phase"] in (Phase.STARTING, Phase.ENV_START):
            self._settles_at = now + SETTLING_S
        if not self._spares or self._is_probe or now < self._settles_at:
            return ()
        return os.getpid(), self._work.pid, self._spares.pid

    def _obey(self, order: Order) -> None:
        if isinstance(order, messages.SetCap):
            self._pressure.cap_bytes = order.cap_bytes
            return
        if isinstance(order, messages.Stop):
            self._stop_since = self._stop_since or time.monotonic()
            self._offer(messages.Stopping())
        self._tell_work(order.encode())

    def _is_stop_overdue(self, now: float) -> bool:
        if self._stop_since is None:
            return False
        position = self._heartbeat.read()
        if position["beats"] != self._beats:
            self._beats = position["beats"]
            self._alive_at = now
        if position["phase"] in GRACES_S:
            grace_s = GRACES_S[position["phase"]]
        elif now - self._alive_at < self._launch.grace_s:  # It still works, towards the end of its turn.
            grace_s = max(self._launch.grace_s, self._launch.turn_grace_s)
        else:
            grace_s = self._launch.grace_s
        return now - self._stop_since >= grace_s

    def _vitals(self, used_bytes: int) -> dict[str, int]:
        sizes = {"used_bytes": used_bytes, "peak_bytes": self._pressure.peak_bytes}
        return sizes | self._heartbeat.read()

    def _tell_work(self, line: bytes) -> None:
        assert self._work.stdin
        with suppress(OSError):
            self._work.stdin.write(line)
            self._work.stdin.flush()

    def _offer(self, message: Report) -> None:
        """Sends a report, or drops it if the supervisor is not reading, which must not fill the memory."""
        if self._outbox.qsize() < MAX_BACKLOG:
            self._outbox.put(message.encode())

    def _read_orders(self) -> None:
        with suppress(OSError, ValueError):
            for line in sys.stdin.buffer:
                self._orders.put(Order.decode(line))
        self._orders.put(messages.Stop())  # The lifeline has broken.

    def _relay_messages(self, stream: IO[bytes]) -> None:
        for line in stream:
            if line.endswith(b"\n"):
                self._outbox.put(line)
        self._is_talking = False
        self._orders.put(None)

    def _relay_log(self, stream: IO[bytes]) -> None:
        """Passes the output on. A burst waits for a supervisor that reads, but not for one that stopped."""
        is_reading = True
        while line := stream.readline(2000):
            is_reading = self._has_room_within(MAX_WAIT_S if is_reading else 0)
            self._offer(messages.Output(text=line.decode(errors="replace").rstrip()))

    def _has_room_within(self, wait_s: float) -> bool:
        give_up = time.monotonic() + wait_s
        while self._outbox.qsize() >= MAX_BACKLOG // 2:
            if time.monotonic() >= give_up:
                return False
            time.sleep(0.01)
        return True

    def _send(self) -> None:
        with suppress(OSError):
            while line := self._outbox.get():
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()


def _empty(folder: Path) -> bool:
    """Empties a folder, and says whether it could. The folder itself stays, since a spare works in it."""
    try:
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    except OSError:
        return False
    return True


def _show_stacks(processes: list[psutil.Process]) -> None:
    """Aborts each process, so that Python's fault handler prints where each of its threads stands.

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


def _start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


if __name__ == "__main__":
    process_tree.release_stop_signals()  # A sweep's Ray passes them on blocked.
    first_line = sys.stdin.buffer.readline()
    if first_line:
        Keeper(Launch.of(json.loads(first_line))).run()
    os._exit(0)  # A thread is still reading the lifeline.
