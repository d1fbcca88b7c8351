"""Claims and waiters as files in the shared folder: `claim-*.json` and `wait-*.json`, each with a `.lock`.

An entry counts for as long as its lock is held, so the files of a dead process are harmless, also where
they cannot be removed.
"""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, lock_descriptor, unlock_descriptor
from pydantic import ValidationError

from harness.errors import Refused
from harness.host.claims import gpus, shared_folder
from harness.host.claims.room import Held, Waiter

# Raise this when a key of a claim changes its meaning. Of a newer claim, only the size is trusted.
VERSION = 2
LOCK_WAIT_S = 120.0
LOCK_RETRY_S = 0.02
# A waiter writes its file at every try. One that has stopped, as after Ctrl-Z, is passed until it goes on.
ASLEEP_S = 30.0

Kind = Literal["claim", "wait"]


@dataclass
class Ledger:
    """The live entries of the shared folder."""

    folder: Path
    claims: list[Held] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)  # those that are awake
    next_place: int = 0

    @contextmanager
    def entry(self, kind: Kind) -> Iterator[Path]:
        """Gives the path for a new entry, which is live until the end."""
        path = self.folder / f"{kind}-{secrets.token_hex(8)}.json"
        with ExitStack() as ending:
            ending.callback(_remove, path)  # Windows removes no file that is open.
            ending.enter_context(FileLock(path.with_suffix(".lock"), mode=shared_folder.LOCK_MODE))
            yield path


@contextmanager
def read() -> Iterator[Ledger]:
    """Gives the live entries. No other process can add one until the end."""
    try:
        folder = shared_folder.make()
        with _locked(folder / shared_folder.LOCK_NAME, LOCK_WAIT_S):
            ledger = Ledger(folder)
            _read_claims(ledger)
            _read_waiters(ledger)
            yield ledger
    except OSError as error:
        raise Refused(
            f"Runs note their caps in {shared_folder.location()}, which cannot be used: {error}. "
            "Set HARNESS_CLAIMS to a folder that all of this machine's runs can write."
        ) from error


def _read_claims(ledger: Ledger) -> None:
    for path, note, status in _live(ledger.folder, "claim"):
        with suppress(ValidationError):
            claim = Held.model_validate(note)
            if claim.version <= VERSION:
                ledger.claims.append(claim)
                continue
        where = f"{str(path)!r} of user {status.st_uid}"
        try:
            ledger.claims.append(_at_its_worst(note, str(note.get("name", where))))
        except ValidationError:
            ledger.unreadable.append(where)


def _at_its_worst(note: dict[str, Any], name: str) -> Held:
    """Returns a claim of which only the size is trusted.

    It counts as unused, and as holding every GPU unless it lists none.
    """
    held_gpus = [] if note.get("gpus") == [] else [gpu.uuid for gpu in gpus.find()]
    return Held.model_validate(
        {
            "version": VERSION,
            "name": f"{name:.200} (a newer or damaged claim)",
            "memory_bytes": note.get("memory_bytes"),
            "used_bytes": 0,
            "gpus": held_gpus,
            "is_reserve": True,
        }
    )


def _read_waiters(ledger: Ledger) -> None:
    """Adds the waiters. One that cannot be read is passed: it holds nothing, and may be waiting for us."""
    for _, note, status in _live(ledger.folder, "wait"):
        with suppress(ValidationError):
            waiter = Waiter.model_validate(note)
            ledger.next_place = max(ledger.next_place, waiter.place + 1)
            if time.time() - status.st_mtime < ASLEEP_S:
                ledger.waiters.append(waiter)


def _live(folder: Path, kind: Kind) -> Iterator[tuple[Path, dict[str, Any], os.stat_result]]:
    """Yields each entry whose lock is held, with its content and status, and removes the others."""
    for path in list(folder.glob(f"{kind}-*.json")):
        try:
            with _locked(path.with_suffix(".lock"), 0):
                pass
        except TimeoutError:
            with suppress(FileNotFoundError):
                note = shared_folder.read(path)
                if note is not None:
                    yield path, note, path.lstat()
        except FileNotFoundError:
            _remove(path)
        except OSError:
            continue  # Every version's lock is a plain file that all can open, so this is no entry.
        else:
            _remove(path)


@contextmanager
def _locked(path: Path, wait_s: float) -> Iterator[None]:
    """Holds the lock of an existing file. FileLock would refuse another user's file in a sticky folder."""
    flags = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
    descriptor = shared_folder.open_plain(path, flags)
    with ExitStack() as ending:
        ending.callback(os.close, descriptor)
        give_up = time.monotonic() + wait_s
        while not lock_descriptor(descriptor, blocking=False):
            if time.monotonic() >= give_up:
                raise TimeoutError(f"another process has held {path.name} for {wait_s:g} s")
            time.sleep(LOCK_RETRY_S)
        ending.callback(unlock_descriptor, descriptor)
        yield


def _remove(path: Path) -> None:
    shared_folder.remove(path, path.with_suffix(".lock"))
