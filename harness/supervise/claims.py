"""The memory and GPUs that this machine's live runs hold, whichever terminal or user started them.

A cap counts in full, also while its run uses less. A claim lasts as long as its lock, so none goes stale.
"""

import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from harness.errors import Refused
from harness.supervise import gpus
from harness.supervise.runtimes.base import Runtime
from harness.units import MIB, parse_bytes, show_bytes

NOTED_CHANGE_BYTES = 16 * MIB
RETRY_S = 0.5
MAX_NAMED = 4
FOR_ALL_USERS = 0o666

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


@dataclass(frozen=True)
class Room:
    free_bytes: int
    unheld_bytes: int  # what would be free if the other runs were gone
    claims: list[dict[str, Any]]

    @property
    def others(self) -> str:
        """A sentence on who holds the rest, with a space before it, or nothing."""
        if not self.claims:
            return ""
        names = sorted(claim["name"] for claim in self.claims)
        more = f" and {len(names) - MAX_NAMED} more" if names[MAX_NAMED:] else ""
        held = show_bytes(sum(claim["memory_bytes"] for claim in self.claims))
        return f" Other runs hold {held}: {', '.join(names[:MAX_NAMED])}{more}."


class Claim:
    def __init__(self, path: Path, demand: Demand, gpu_ids: tuple[str, ...]) -> None:
        self.gpus = gpu_ids
        self._path = path
        self._entry: dict[str, Any] = {"name": demand.name, "gpus": gpu_ids}
        self._write(memory_bytes=demand.memory_bytes, used_bytes=0)

    def note_use(self, used_bytes: int) -> None:
        """What is in use is already missing from the machine's free memory, and must not count twice."""
        if abs(used_bytes - self._entry["used_bytes"]) >= NOTED_CHANGE_BYTES:
            with suppress(OSError):
                self._write(used_bytes=used_bytes)

    def resize(self, memory_bytes: int) -> None:
        self._write(memory_bytes=memory_bytes)

    def _write(self, **changes: int) -> None:
        self._entry |= changes
        with tempfile.NamedTemporaryFile(
            "w", dir=self._path.parent, prefix=self._path.stem, delete=False
        ) as draft:
            json.dump(self._entry, draft)
        Path(draft.name).chmod(0o644)
        Path(draft.name).replace(self._path)


def room(runtime: Runtime) -> Room:
    with _ledger() as folder:
        return _room(folder, runtime)


@contextmanager
def hold(demand: Demand, runtime: Runtime, wait: Wait | None = None) -> Iterator[Claim]:
    """Raises Refused if there is no room and no `wait`."""
    usable = [gpu.uuid for gpu in gpus.find()] if demand.gpus else []
    if len(usable) < demand.gpus:
        raise Refused(
            f"{demand.name} needs {demand.gpus} GPU, and nvidia-smi lists {len(usable)} that it may use. "
            "Set budget.gpus=0, or see `python -m harness doctor`."
        )
    with ExitStack() as held:
        while True:
            with _ledger() as folder:
                now = _room(folder, runtime)
                free_gpus = [
                    each for each in usable if all(each not in claim["gpus"] for claim in now.claims)
                ]
                if not (problem := _shortage(demand, now, len(free_gpus))):
                    path = folder / f"claim-{secrets.token_hex(8)}.json"
                    held.callback(_remove, path)
                    held.enter_context(FileLock(path.with_suffix(".lock"), mode=FOR_ALL_USERS))
                    claim = Claim(path, demand, tuple(free_gpus[: demand.gpus]))
                    break
            if not wait:
                raise Refused(f"{problem} Wait for room, or ask for less. With -m, a run waits by itself.")
            wait(problem)
            time.sleep(RETRY_S)
        yield claim


def _shortage(demand: Demand, now: Room, free_gpus: int) -> str | None:
    if (needed := demand.memory_bytes + demand.headroom_bytes) > now.free_bytes:
        return (
            f"{demand.name} needs {show_bytes(needed)}, and {show_bytes(now.free_bytes)} is free.{now.others}"
        )
    return f"{demand.name} needs a GPU, and all are held.{now.others}" if free_gpus < demand.gpus else None


def _room(folder: Path, runtime: Runtime) -> Room:
    claims, available = list(_live_claims(folder)), runtime.free_bytes()
    held = sum(claim["memory_bytes"] for claim in claims)
    used = sum(min(claim["used_bytes"], claim["memory_bytes"]) for claim in claims)
    unheld = min(available + used, _limit_bytes())
    return Room(max(0, unheld - held), unheld, claims)


def _limit_bytes() -> int:
    try:
        return parse_bytes(os.environ.get("HARNESS_MEMORY") or psutil.virtual_memory().total)
    except ValueError as error:
        raise Refused(f"HARNESS_MEMORY: {error}.") from error


def _live_claims(folder: Path) -> Iterator[dict[str, Any]]:
    for path in folder.glob("claim-*.json"):
        try:
            with FileLock(path.with_suffix(".lock"), timeout=0, mode=FOR_ALL_USERS):
                pass
        except Timeout:
            with suppress(FileNotFoundError, ValueError):
                yield json.loads(path.read_bytes())
        else:
            _remove(path)


def _remove(claim: Path) -> None:
    for path in claim.parent.glob(f"{claim.stem}*"):
        with suppress(OSError):
            path.unlink()


@contextmanager
def _ledger() -> Iterator[Path]:
    """The folder of claims, held still."""
    shared = Path(os.environ.get("PROGRAMDATA", "") if sys.platform == "win32" else "/var/tmp")
    folder = Path(os.environ.get("HARNESS_CLAIMS") or shared / "harness-claims")
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o777)
        with FileLock(folder / "ledger.lock", timeout=120, mode=FOR_ALL_USERS):
            yield folder
    except OSError as error:
        raise Refused(
            f"Runs note their caps in {folder}, which cannot be used: {error}. "
            "Set HARNESS_CLAIMS to a folder that all of this machine's runs can write."
        ) from error
