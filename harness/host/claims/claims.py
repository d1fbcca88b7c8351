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
from typing import Any

from harness.errors import Refused
from harness.host.claims import gpus, ledger, shared_folder
from harness.host.claims.ledger import VERSION, Ledger
from harness.host.claims.room import Held, Waiter, served_first
from harness.host.claims.room import Room as Room
from harness.host.runtimes.base import Runtime
from harness.host.slurm import allocation
from harness.util.units import MIB, parse_bytes, show_bytes

NOTED_CHANGE_BYTES = 16 * MIB
RETRY_S, MAX_RETRY_S = 0.5, 5.0

# Called again and again with the reason, while a demand waits. It may raise, to give up.
Wait = Callable[[str], None]


@dataclass(frozen=True)
class Turn:
    """For a sweep's job, which waits for room where a single run would be refused."""

    most_bytes: int  # for a probe
    wait: Wait


@dataclass(frozen=True)
class Demand:
    name: str
    memory_bytes: int
    gpus: int = 0
    headroom_bytes: int = 0  # must be free as well, and is not held
    is_reserve: bool = False  # a sweep's own, which lasts until its jobs have had their turns

    @property
    def needed_bytes(self) -> int:
        return self.memory_bytes + self.headroom_bytes


class Claim:
    def __init__(self, path: Path, demand: Demand, gpu_ids: list[str]) -> None:
        self.gpus = tuple(gpu_ids)
        self._path = path
        self._held = Held(
            version=VERSION, name=demand.name, memory_bytes=demand.memory_bytes, used_bytes=0, gpus=gpu_ids
        )
        self._write(is_reserve=demand.is_reserve, slurm_job=_slurm_job())

    def note_use(self, used_bytes: int) -> None:
        """What is in use is already missing from the machine's free memory, and must not count twice."""
        if abs(used_bytes - self._held.used_bytes) >= NOTED_CHANGE_BYTES:
            with suppress(OSError):
                self._write(used_bytes=used_bytes)

    def resize(self, memory_bytes: int) -> None:
        self._write(memory_bytes=memory_bytes)

    @contextmanager
    def as_reserve(self) -> Iterator[None]:
        """While its holder needs another claim, this one cannot end."""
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


def room(runtime: Runtime) -> Room:
    """For a demand that arrives now, and does not wait."""
    outer = _outer.get()
    with outer.as_reserve() if outer else ExitStack(), ledger.read() as entries:
        return _room(entries, runtime, entries.next_place, is_dependent=bool(outer))


@contextmanager
def hold(demand: Demand, runtime: Runtime, wait: Wait | None = None) -> Iterator[Claim]:
    """Raises Refused if there is no room and no `wait`, or if there never can be."""
    outer = _outer.get()
    with ExitStack() as held:
        if outer:
            held.enter_context(outer.as_reserve())
        is_dependent = bool(outer) or (bool(wait) and not demand.is_reserve)
        claim = _take(demand, runtime, wait, held, is_dependent=is_dependent)
        held.callback(_outer.set, outer)
        _outer.set(claim)
        yield claim


def _take(
    demand: Demand, runtime: Runtime, wait: Wait | None, held: ExitStack, *, is_dependent: bool
) -> Claim:
    usable = _usable_gpus(demand)
    if demand.needed_bytes > (limit_bytes := _limit_bytes(runtime)):
        raise Refused(
            f"{demand.name} needs {show_bytes(demand.needed_bytes)}, and all runs "
            f"{'in this Slurm job' if _slurm_job() else 'on this machine'} together "
            f"may hold {show_bytes(limit_bytes)}. Lower budget.memory."
        )
    with ExitStack() as in_line:
        ticket, place = None, 0
        while True:
            with ledger.read() as entries:
                place = place if ticket else entries.next_place
                now = _room(entries, runtime, place, is_dependent=is_dependent)
                free_gpus = now.free_gpus(usable)
                if not (problem := _shortage(demand, now, len(free_gpus))):
                    in_line.close()
                    return Claim(held.enter_context(entries.entry("claim")), demand, free_gpus[: demand.gpus])
                if not wait:
                    raise Refused(
                        f"{problem} Wait for room, or ask for less. With -m, a run waits by itself."
                    )
                ticket = ticket or in_line.enter_context(entries.entry("wait"))
                waiter = Waiter(
                    version=VERSION,
                    name=demand.name,
                    place=place,
                    needed_bytes=demand.needed_bytes,
                    unheld_bytes=now.unheld_bytes,
                    gpu_count=demand.gpus,
                    usable_gpus=usable,
                    is_dependent=is_dependent,
                    slurm_job=_slurm_job(),
                )
                shared_folder.write(ticket, waiter.model_dump())
            wait(problem)
            # Each try reads every entry, so the back of a long line tries less often.
            time.sleep(min(RETRY_S * (1 + len(now.ahead) / 2), MAX_RETRY_S))


def _usable_gpus(demand: Demand) -> list[str]:
    usable = [gpu.uuid for gpu in gpus.find()] if demand.gpus else []
    if len(usable) < demand.gpus:
        raise Refused(
            f"{demand.name} needs {demand.gpus} GPU, and nvidia-smi lists {len(usable)} that it may use. "
            "Set budget.gpus=0, or see `python -m harness doctor`."
        )
    return usable


def _shortage(demand: Demand, now: Room, free_gpus: int) -> str | None:
    if demand.needed_bytes > now.free_bytes:
        needed, free = show_bytes(demand.needed_bytes), show_bytes(now.free_bytes)
        return f"{demand.name} needs {needed}, and {free} is free.{now.others}"
    return f"{demand.name} needs a GPU, and all are held.{now.others}" if free_gpus < demand.gpus else None


def _room(entries: Ledger, runtime: Runtime, place: int, *, is_dependent: bool) -> Room:
    job = _slurm_job()
    claims = [claim for claim in entries.claims if job in ("", claim.slurm_job)]
    used_bytes = sum(min(claim.used_bytes, claim.memory_bytes) for claim in claims)
    unheld_bytes = max(0, min(runtime.free_bytes() + used_bytes, _limit_bytes(runtime)))
    earlier = [each for each in entries.waiters if each.place < place and each.slurm_job == job]
    ahead = list(served_first(earlier, claims, is_dependent=is_dependent))
    return Room(unheld_bytes, claims, ahead, [] if job else entries.unreadable)


def _slurm_job() -> str:
    return job.id if (job := allocation.current()) else ""


def _limit_bytes(runtime: Runtime) -> int:
    try:
        limit_bytes = parse_bytes(os.environ.get("HARNESS_MEMORY") or runtime.total_bytes())
    except ValueError as error:
        raise Refused(f"HARNESS_MEMORY: {error}.") from error
    if (job := allocation.current()) and job.memory_bytes:
        return min(limit_bytes, max(0, job.memory_bytes - allocation.SUPERVISOR_BYTES))
    return limit_bytes
