"""The sweep's owner: it starts the dispatcher, measures it, and shows the jobs until they end."""

import queue
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

import psutil

from harness.config.sweeps import SweepConfig
from harness.errors import HarnessError, Refused
from harness.host.claims import claims, gpus
from harness.host.plan import planner
from harness.host.runtimes.base import WorkerSpec
from harness.host.runtimes.local import LocalRuntime
from harness.host.supervise.deadline import Deadline
from harness.host.supervise.progress import SweepWatcher
from harness.host.supervise.signals import Stops
from harness.host.supervise.worker import Worker
from harness.host.sweep import resources
from harness.host.sweep.resources import Need, Pool
from harness.storage import job_status, locks, record, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.journal import Log
from harness.storage.sweeps import Resources, SweepRecord
from harness.util.units import GIB, exact_bytes, show_bytes
from harness.worker.keeper import memory
from harness.worker.protocol import messages
from harness.worker.protocol.messages import Launch, Report
from harness.worker.protocol.tasks import DispatcherTask

# Claimed for Ray and the launcher until they have been measured.
STARTING_BYTES = GIB
VIEW_S = 0.5
STOP_GRACE_S = 900.0
NO_CAP = 2**60


class Launcher:
    def __init__(self, folder: SweepFolder, watcher: SweepWatcher, deadline: Deadline) -> None:
        self._folder = folder
        self._watcher = watcher
        self._inbox: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._output: deque[str] = deque(maxlen=1000)
        self._said: set[str] = set()
        self.stops = Stops()
        self.deadline = deadline
        self.was_asked_to_stop = False  # by a person
        self.machine_bytes = 0  # what a probe can be sure to get here, sooner or later

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._watcher.say(text)

    def wait(self, reason: str) -> None:
        if "waiting" not in self._said:
            self._said.add("waiting")
            self._watcher.say(f"Waiting for room. {reason}")

    @contextmanager
    def started(self, kind: str, settings: SweepConfig, needs: Sequence[Need]) -> Iterator[Pool]:
        """Starts or joins Ray, and measures it. Nothing is written to the sweep's folder yet."""
        runtime = LocalRuntime()
        room = claims.room(runtime)
        memory_bytes = _limit_bytes(settings, room)
        cpus = settings.cpus or runtime.cpus()
        self.machine_bytes = planner.auto_bytes(room.unheld_bytes)
        # With room for a job as well, so that two sweeps' reserves cannot shut each other's jobs out.
        largest = 0 if settings.address else max(need.memory_bytes for need in needs)
        headroom = max(0, min(largest, (memory_bytes or 0) - STARTING_BYTES))
        demand = claims.Demand(
            str(self._folder.path), STARTING_BYTES, headroom_bytes=headroom, is_reserve=True
        )
        gpu_count = len(gpus.find()) if any(need.gpus for need in needs) else 0
        task = DispatcherTask(
            folder=str(self._folder.path),
            sweep_kind=kind,
            address=settings.address,
            memory_bytes=memory_bytes,
            cpus=cpus,
            gpus=gpu_count,
        )

        with claims.hold(demand, runtime, self.wait) as self._claim:
            self._watcher.say(f"Joining Ray at {settings.address}." if settings.address else "Starting Ray.")
            spec = WorkerSpec("sweep", self._folder, "write", NO_CAP, cpus=None, threads=1, network=True)
            launch = Launch(role=task.role, task=asdict(task), grace_s=STOP_GRACE_S, sample_s=VIEW_S)
            self._dispatcher = Worker(runtime, spec, launch, self._deliver)
            try:
                ready = self._inbox.get()
                if not isinstance(ready, messages.RayReady):
                    raise Refused(self._last_words())
                nodes = [Need(*node) for node in ready.nodes]
                if not settings.address:  # Ray was given whole CPUs.
                    nodes = [Need(nodes[0].memory_bytes, cpus, gpu_count)]
                own_bytes = ready.own_bytes + _own_bytes()
                self._claim.note_use(own_bytes)
                yield Pool(memory_bytes, nodes, own_bytes, ready.worker_bytes, bool(settings.address))
            finally:
                self._dispatcher.end()

    def share_out(self, pool: Pool, needs: Sequence[Need]) -> Resources:
        shares = resources.share_out(pool, needs)
        self._claim.resize(shares.reserve_bytes)
        return shares

    def run(self, sweep: SweepRecord) -> tuple[bool, str]:
        """Runs the jobs, and returns whether it was interrupted, and any trouble of the sweep's own.

        The caller holds the owner's lock.
        """
        folder = self._folder
        log = Log(folder.log)
        assert self._dispatcher.process
        sweep.state = "running"
        sweep.message = None
        sweep.starts += 1
        sweep.scratch = self._dispatcher.process.scratch
        folder.stop_request.unlink(missing_ok=True)
        sweep.write(folder)
        self._watcher.say(_announcement(folder, sweep.allotment))
        self._dispatcher.tell(messages.Go())
        try:
            self._follow(sweep, log)
        finally:
            self._dispatcher.end()
            log.close()
            if not self._has_finished and sweep.allotment.cpus:
                end_leftovers(folder, patient=not self.stops.is_urgent)
        interrupted = bool(self.stops.numbers or self.deadline.reason) or folder.stop_request.exists()
        if interrupted or self._has_finished:
            return interrupted, ""
        return False, self._last_words()

    def _follow(self, sweep: SweepRecord, log: Log) -> None:
        follower = job_status.Follower(self._folder)
        told_to_stop = False
        is_gone = False
        while not is_gone and not self.stops.is_urgent:
            is_gone = self._dispatcher.ends_within(VIEW_S)
            while self._output:
                log.write(self._output.popleft())
            if not told_to_stop and self._should_stop():
                self._watcher.say(f"Stopping every job at a checkpoint.{self.stops.hint}")
                self._dispatcher.tell(messages.Stop())
                told_to_stop = True
            own_bytes = _own_bytes()
            sweep.own_peak_bytes = max(sweep.own_peak_bytes, self._dispatcher.vitals.peak_bytes + own_bytes)
            self._watcher.show_jobs(follower.jobs())

    def _deliver(self, _: Worker, message: Report) -> None:
        if isinstance(message, messages.Output):
            self._output.append(message.text)
        else:
            self._inbox.put(message)

    def _last_words(self) -> str:
        crash = self._dispatcher.crash
        if isinstance(crash, messages.Failed):
            return crash.message
        return f"The sweep's Ray ended early ({crash.message if crash else 'it was killed'})."

    @property
    def _has_finished(self) -> bool:
        return isinstance(self._dispatcher.last_word, messages.Finished)

    def _should_stop(self) -> bool:
        """Says whether the jobs must stop, and notes whether a person asked. It is asked until they must."""
        # The dispatcher itself leaves a stop request at a signal, which is no person's.
        is_requested = self._folder.stop_request.exists() and not self.stops.numbers
        self.was_asked_to_stop = is_requested or self.stops.is_from_a_terminal
        return self.was_asked_to_stop or bool(self.stops.numbers) or self.deadline.has_passed()


def end_leftovers(folder: SweepFolder, *, patient: bool) -> None:
    """Ends the workers that a dead dispatcher has left. If `patient`, they may first finish their saves."""
    deadline = time.monotonic()
    if patient:
        deadline += locks.LAST_CHECKPOINT_WAIT_S
    for entry in sweeps.entries(folder):
        job = folder.job(entry.number)
        if not job.exists():
            continue
        with suppress(HarnessError):
            run = record.read(job)
            if run.state != "running":
                continue
            while (locks.is_owned(job) or locks.is_written(job)) and time.monotonic() < deadline:
                time.sleep(0.1)
            if run.plan["runtime"] in ("docker", "podman") and not locks.is_owned(job):
                from harness.host.runtimes.containers import DockerRuntime

                DockerRuntime(run.plan["runtime"]).remove_leftovers(job)


def _limit_bytes(settings: SweepConfig, room: claims.Room) -> int | None:
    if settings.address:
        return settings.memory
    fits = planner.auto_bytes(room.unheld_bytes)
    if (settings.memory or 0) > room.unheld_bytes or fits < STARTING_BYTES:
        remedy = "Close other programs"
        if fits >= STARTING_BYTES:
            remedy += f", or set sweep.memory={exact_bytes(fits)}"
        raise Refused(
            f"sweep.memory={exact_bytes(settings.memory or STARTING_BYTES)} is more than the "
            f"{show_bytes(room.unheld_bytes)} that this machine has free for runs. {remedy}."
        )
    return settings.memory or fits


def _own_bytes() -> int:
    return memory.read_processes([psutil.Process()]).used_bytes


def _announcement(folder: SweepFolder, shares: Resources) -> str:
    total = f"sweep.memory is {show_bytes(shares.memory_bytes)}, and " if shares.memory_bytes else ""
    return (
        f"Sweep folder: {folder.path}\nUp to {shares.slots} at once: "
        f"{total}the sweep's own processes get {show_bytes(shares.reserve_bytes)}."
    )
