"""The memory and GPUs that this machine's live runs hold, whichever terminal or user started them.

A cap counts in full, also while its run uses less. Demands are served in order of arrival: see `room`.
Slurm has already shared its node out, so a run inside a job counts only that job's memory and claims.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from harness.errors import Refused
from harness.host.claims import gpus, ledger, shared_folder
from harness.host.claims.ledger import VERSION, Ledger
from harness.host.claims.room import Held, Waiter, served_first
from harness.host.claims.room import Room as Room
from harness.host.slurm import allocation
from harness.util.units import MIB, parse_bytes, show_bytes

NOTED_CHANGE_BYTES = 16 * MIB
RETRY_S = 0.5
MAX_RETRY_S = 5.0

# Called again and again with the reason, while a demand waits. It may raise, to give up.
Wait = Callable[[str], None]


class Machine(Protocol):
    """The memory of the machine that workers run on, as a runtime sees it."""

    def free_bytes(self) -> int: ...

    def total_bytes(self) -> int: ...


@dataclass(frozen=True)
class Turn:
    """Lets a sweep's job wait for room, where a single run would be refused."""

    most_bytes: int  # for a probe
    wait: Wait


@dataclass(frozen=True)
class Demand:
    """What a run, a probe or a sweep asks to hold."""

    name: str
    memory_bytes: int
    gpus: int = 0
    headroom_bytes: int = 0  # must be free as well, and is not held
    is_reserve: bool = False  # a sweep's own, which lasts until its jobs have had their turns

    @property
    def needed_bytes(self) -> int:
        return self.memory_bytes + self.headroom_bytes


class Claim:
    """A demand that was met. It keeps its entry in the ledger up to date."""

    def __init__(self, path: Path, demand: Demand, gpu_ids: list[str]) -> None:
        self.gpus = tuple(gpu_ids)
        self._path = path
        self._held = Held(
            version=VERSION, name=demand.name, memory_bytes=demand.memory_bytes, used_bytes=0, gpus=gpu_ids
        )
        self._write(is_reserve=demand.is_reserve, slurm_job=_slurm_job())

    def note_use(self, used_bytes: int) -> None:
        """Notes what is in use. That is already missing from the free memory, and must not count twice."""
        if abs(used_bytes - self._held.used_bytes) >= NOTED_CHANGE_BYTES:
            with suppress(OSError):
                self._write(used_bytes=used_bytes)

    def resize(self, memory_bytes: int) -> None:
        self._write(memory_bytes=memory_bytes)

    @contextmanager
    def as_reserve(self) -> Iterator[None]:
        """Marks this claim as one that cannot end, for as long as its holder needs another."""
        before = self._held.is_reserve
        with suppress(OSError):
            self._write(is_reserve=True)
        try:
            yield
        finally:
            with suppress(OSError):
                self._write(is_reserve=before)

    def _write(self, **changes: Any) -> None:
        self._held = self._held.model_copy(update=changes)
        shared_folder.write(self._path, self._held.model_dump())


# The claim that this thread holds, as a sweep does during its probes, or a run whose watcher evaluates.
_outer: ContextVar[Claim | None] = ContextVar("outer claim", default=None)


def room(machine: Machine) -> Room:
    """Returns the room for a demand that arrives now, and does not wait."""
    outer = _outer.get()
    with ExitStack() as held:
        if outer:
            held.enter_context(outer.as_reserve())
        entries = held.enter_context(ledger.read())
        return _room(entries, machine, entries.next_place, is_dependent=bool(outer))


@contextmanager
def hold(demand: Demand, machine: Machine, wait: Wait | None = None) -> Iterator[Claim]:
    """Holds a claim until the end. Raises Refused if there is no room and no `wait`, or never can be."""
    outer = _outer.get()
    with ExitStack() as held:
        if outer:
            held.enter_context(outer.as_reserve())
        is_sweeps_job = wait is not None and not demand.is_reserve
        claim = _take(demand, machine, wait, held, is_dependent=bool(outer) or is_sweeps_job)
        held.callback(_outer.set, outer)
        _outer.set(claim)
        yield claim


def _take(
    demand: Demand, machine: Machine, wait: Wait | None, held: ExitStack, *, is_dependent: bool
) -> Claim:
    """Returns a claim that lasts as long as `held`, after waiting in line if need be."""
    usable_gpus = _usable_gpus(demand)
    _require_within_limit(demand, machine)
    with ExitStack() as in_line:
        ticket = None  # this demand's entry among the waiters
        place = 0
        while True:
            with ledger.read() as entries:
                if not ticket:
                    place = entries.next_place
                now = _room(entries, machine, place, is_dependent=is_dependent)
                free_gpus = now.free_gpus(usable_gpus)
                problem = _shortage(demand, now, len(free_gpus))
                if not problem:
                    in_line.close()
                    path = held.enter_context(entries.entry("claim"))
                    return Claim(path, demand, free_gpus[: demand.gpus])
                if not wait:
                    raise Refused(
                        f"{problem} Wait for room, or ask for less. With -m, a run waits by itself."
                    )
                if not ticket:
                    ticket = in_line.enter_context(entries.entry("wait"))
                waiter = Waiter(
                    version=VERSION,
                    name=demand.name,
                    place=place,
                    needed_bytes=demand.needed_bytes,
                    unheld_bytes=now.unheld_bytes,
                    gpu_count=demand.gpus,
                    usable_gpus=usable_gpus,
                    is_dependent=is_dependent,
                    slurm_job=_slurm_job(),
                )
                shared_folder.write(ticket, waiter.model_dump())
            wait(problem)
            # Each try reads every entry, so the back of a long line tries less often.
            time.sleep(min(RETRY_S * (1 + len(now.ahead) / 2), MAX_RETRY_S))


def _usable_gpus(demand: Demand) -> list[str]:
    if not demand.gpus:
        return []
    usable = [gpu.uuid for gpu in gpus.find()]
    if len(usable) < demand.gpus:
        raise Refused(
            f"{demand.name} needs {demand.gpus} GPU, and nvidia-smi lists {len(usable)} that it may use. "
            "Set budget.gpus=0, or see `python -m harness doctor`."
        )
    return usable


def _require_within_limit(demand: Demand, machine: Machine) -> None:
    limit_bytes = _limit_bytes(machine)
    if demand.needed_bytes > limit_bytes:
        where = "in this Slurm job" if _slurm_job() else "on this machine"
        raise Refused(
            f"{demand.name} needs {show_bytes(demand.needed_bytes)}, and all runs {where} together "
            f"may hold {show_bytes(limit_bytes)}. Lower budget.memory."
        )


def _shortage(demand: Demand, now: Room, free_gpus: int) -> str | None:
    """Returns words on what the demand lacks, or None if it fits."""
    if demand.needed_bytes > now.free_bytes:
        needed = show_bytes(demand.needed_bytes)
        return f"{demand.name} needs {needed}, and {show_bytes(now.free_bytes)} is free.{now.others}"
    if free_gpus < demand.gpus:
        return f"{demand.name} needs a GPU, and all are held.{now.others}"
    return None


def _room(entries: Ledger, machine: Machine, place: int, *, is_dependent: bool) -> Room:
    slurm_job = _slurm_job()
    if slurm_job:
        claims = [claim for claim in entries.claims if claim.slurm_job == slurm_job]
        unreadable = []
    else:
        claims = entries.claims
        unreadable = entries.unreadable
    used_bytes = sum(min(claim.used_bytes, claim.memory_bytes) for claim in claims)
    unheld_bytes = max(0, min(machine.free_bytes() + used_bytes, _limit_bytes(machine)))
    earlier = [waiter for waiter in entries.waiters if waiter.place < place and waiter.slurm_job == slurm_job]
    ahead = list(served_first(earlier, claims, is_dependent=is_dependent))
    return Room(unheld_bytes, claims, ahead, unreadable)


def _slurm_job() -> str:
    """Returns the id of the Slurm job that this process runs in, or an empty string."""
    slurm_job = allocation.current()
    return slurm_job.id if slurm_job else ""


def _limit_bytes(machine: Machine) -> int:
    """Returns the most that all runs may hold together."""
    try:
        limit_bytes = parse_bytes(os.environ.get("HARNESS_MEMORY") or machine.total_bytes())
    except ValueError as error:
        raise Refused(f"HARNESS_MEMORY: {error}.") from error
    slurm_job = allocation.current()
    if slurm_job and slurm_job.memory_bytes:
        return min(limit_bytes, max(0, slurm_job.memory_bytes - allocation.SUPERVISOR_BYTES))
    return limit_bytes
