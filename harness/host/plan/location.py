"""Where a run may live: writable, on a real disk, and short enough for every path that it will write."""

import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import names
from harness.host.slurm import allocation
from harness.storage.folder import LONGEST_INNER_PATH, RunFolder
from harness.util import filesystems

# Each counts the zero that ends a path.
PATH_LIMITS = {"win32": 260, "darwin": 1024}
POSIX_PATH_LIMIT = 4096
SYNCED = re.compile(
    r"dropbox|onedrive|google ?drive|my drive|icloud|mobile documents|cloudstorage|nextcloud|box sync",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Location:
    folder: RunFolder
    path_limit: int
    warnings: list[str]

    @property
    def longest_path(self) -> int:
        return _longest_path(self.folder.path)

    @property
    def nearest_existing(self) -> Path:
        return _nearest_existing(self.folder.path)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.nearest_existing).free


def choose(config: Config, job: str = "") -> Location:
    """Returns the place for a new run, or for that job of a new sweep. It creates nothing."""
    name = names.check(config.run.name) if config.run.name else names.invent(config)
    if config.run.root:
        location = check(RunFolder(Path(config.run.root).expanduser().resolve() / name / job), config)
    else:
        location = _default_or_shorter(Path(name, job), config)
    path = location.folder.path.parent if job else location.folder.path
    if os.path.lexists(path):
        raise Refused(
            f"{path} already exists. Pick another run.name, or go on with: python -m harness resume {path}"
        )
    return location


def earlier(config: Config) -> Path | None:
    """Returns where a run or a sweep of this run.name already is, if anywhere."""
    path = Path(config.run.root or "runs").expanduser().resolve() / names.check(str(config.run.name))
    if not (config.run.root or path.exists()):
        with suppress(Refused):
            path = _default_or_shorter(Path(path.name), config).folder.path
    return path if path.exists() else None


def check(folder: RunFolder, config: Config) -> Location:
    """Returns this folder as a location. Raises Refused if a run cannot live there."""
    limit = config.run.path_limit or PATH_LIMITS.get(sys.platform, POSIX_PATH_LIMIT)
    _check_suitable(folder.path, limit)
    _check_writable(folder.path)
    risk = _risk(folder.path, config)
    warnings = [f"{risk} A local run.root is safer."] if risk else []
    return Location(folder, limit, warnings)


def _risk(path: Path, config: Config) -> str | None:
    """Returns what is risky about a network or a synced folder. Under Slurm, unshared locks are refused."""
    option = filesystems.unshared_locks(path)
    if option:
        problem = f"{path.parent} is mounted with {option}, so other machines do not see its locks."
        if config.launcher.is_slurm:
            raise Refused(
                f"{problem} A run there could get two writers. Set run.root to other shared storage."
            )
        return f"{problem} While a run trains, only this machine can stop or resume it."
    if filesystems.is_network(path):
        if config.launcher.is_slurm or allocation.current():
            return None
        kind = filesystems.kind(path)
        return f"{path.parent} is a network folder ({kind}). Replay is read at every update."
    service = SYNCED.search(str(path.parent))
    if service:
        return f"{path.parent} looks like a synced folder ({service[0]}), which can lock files."
    return None


class _Unsuitable(Refused):
    """A root that is too long or in memory. Where it is only the default, another is tried."""


class TooLong(_Unsuitable):
    """A path inside the run would pass the limit."""


def _default_or_shorter(name: Path, config: Config) -> Location:
    """Returns a place in ./runs or, if that is unsuitable, in the first other root that will do."""
    try:
        return check(RunFolder((Path.cwd() / "runs").resolve() / name), config)
    except _Unsuitable as problem:
        shortest = Path(Path.cwd().anchor, "runs") if sys.platform == "win32" else Path("/var/tmp/runs")
        for root in (Path.home() / "runs", shortest):
            try:
                location = check(RunFolder(root.resolve() / name), config)
            except Refused:
                continue
            location.warnings.append(f"./runs is too long a path, or is in memory. The run goes to {root}.")
            return location
        raise problem from None


def _check_suitable(path: Path, limit: int) -> None:
    longest = _longest_path(path)
    if longest >= limit:
        most = limit - 1 - (longest - _length(path.parent))
        remedy = "Raise run.path_limit"
        if most > 1:
            remedy = f"Set run.root to a path of at most {most} characters"
        raise TooLong(
            f"The run root is too long: its {_length(path.parent)} characters, the name's {len(path.name)} "
            f"and the files inside make a path of {longest}, and the limit is {limit} with its closing zero. "
            f"{remedy}, or shorten run.name."
        )
    kind = filesystems.kind(path)
    if kind in filesystems.MEMORY_BACKED:
        raise _Unsuitable(
            f"{path.parent} is in memory ({kind}), so replay data there would count against the memory cap "
            "and vanish at a reboot. Set run.root to a folder on a disk."
        )


def _check_writable(path: Path) -> None:
    existing = _nearest_existing(path)
    try:
        if not existing.stat().st_mode & 0o222:  # Root could write all the same, and should not.
            raise PermissionError(0, "it is read-only")
        if any(len(os.fsencode(part)) > 255 for part in path.parts):
            raise OSError(0, "a folder's name is longer than 255 bytes")
        with tempfile.TemporaryFile(dir=existing):
            pass
    except OSError as error:
        remedy = "Set run.root to a folder that you can write to."
        raise Refused(f"Cannot write to {existing}: {error.strerror}. {remedy}") from error


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110


def _longest_path(path: Path) -> int:
    return _length(path / LONGEST_INNER_PATH)


def _length(path: Path) -> int:
    """Returns a path's length as the system counts it: in UTF-16 units on Windows, and elsewhere in bytes."""
    if sys.platform == "win32":
        return len(str(path).encode("utf-16-le")) // 2
    return len(os.fsencode(path))
