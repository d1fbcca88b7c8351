"""A worker's memory that the kernel cannot reclaim, without the page cache, and what its level calls for."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
_SIZE_LINE = re.compile(rb"\n(Rss\w+|VmRSS|VmHWM):\s+(\d+)")


@dataclass(frozen=True)
class Reading:
    used_bytes: int
    oom_kills: int = 0
    major_faults: int = 0


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    is_v2: bool

    @staticmethod
    def at(path: str = "", root: Path = CGROUP_ROOT) -> "Cgroup":
        """With no path, the top of the tree, which inside a container is the container's own."""
        is_v2 = (root / "cgroup.controllers").exists()
        return Cgroup((root if is_v2 else root / "memory") / path.lstrip("/"), is_v2)

    def read(self) -> Reading:
        stat = self._table("memory.stat")
        if self.is_v2:
            kills = self._table("memory.events")["oom_kill"]
            return Reading(stat["anon"] + stat["shmem"], kills, stat["pgmajfault"])
        kills = self._table("memory.oom_control")["oom_kill"]
        return Reading(stat["total_rss"] + stat["total_shmem"], kills, stat["total_pgmajfault"])

    def limit_bytes(self) -> int | None:
        limit = (self.folder / ("memory.max" if self.is_v2 else "memory.limit_in_bytes")).read_text()
        return None if limit.startswith("max") else int(limit)

    def _table(self, name: str) -> dict[str, int]:
        words = (self.folder / name).read_text().split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))


class Spikes:
    """Memory that a process took and gave back between two readings.

    Linux marks each process's highest resident size, and lets the mark be reset. Mapped files count in it.
    """

    def __init__(self) -> None:
        self._file_bytes: dict[int, int] = {}

    def since_last(self, processes: Iterable[psutil.Process]) -> int:
        """By how much the largest was above what its process holds now."""
        before, self._file_bytes, largest = self._file_bytes, {}, 0
        for process in processes if sys.platform == "linux" else ():
            with suppress(OSError, KeyError):
                sizes = _status(process.pid)
                Path(f"/proc/{process.pid}/clear_refs").write_bytes(b"5")
                self._file_bytes[process.pid] = sizes[b"RssFile"]
                unmapped = max(0, before[process.pid] - sizes[b"RssFile"])
                largest = max(largest, sizes[b"VmHWM"] - sizes[b"VmRSS"] - unmapped)
        return largest


def read_processes(processes: Iterable[psutil.Process]) -> Reading:
    used = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            used += _process_bytes(process)
    return Reading(used)


def _process_bytes(process: psutil.Process) -> int:
    if sys.platform == "linux":  # psutil does not tell shared memory from mapped files.
        sizes = _status(process.pid)
        return sizes.get(b"RssAnon", 0) + sizes.get(b"RssShmem", 0)
    info = process.memory_info()
    return getattr(info, "private", info.rss)


def _status(pid: int) -> dict[bytes, int]:
    return {
        name: 1024 * int(kib) for name, kib in _SIZE_LINE.findall(Path(f"/proc/{pid}/status").read_bytes())
    }


CHECKPOINT_SHARES = (0.85, 0.95)
NEAR_CAP_SHARE = 0.9
# Close to its cap, a job can evict and reread its own libraries for minutes before the kernel kills it.
STALL_S = 5.0
STALL_FAULTS_PER_S = 20


@dataclass
class Pressure:
    cap_bytes: int
    enforced: bool
    peak_bytes: int = 0
    _warnings: list[float] = field(default_factory=lambda: list(CHECKPOINT_SHARES))
    _near_since: tuple[float, int] | None = None

    def judge(
        self, reading: Reading, now_s: float, spike_bytes: int = 0
    ) -> Literal["checkpoint", "oom"] | None:
        self.peak_bytes = max(self.peak_bytes, reading.used_bytes + spike_bytes)
        share = reading.used_bytes / self.cap_bytes
        if reading.oom_kills or (share > 1 and not self.enforced):
            return "oom"
        if share < NEAR_CAP_SHARE or not self._near_since:
            self._near_since = (now_s, reading.major_faults) if share >= NEAR_CAP_SHARE else None
        elif now_s - self._near_since[0] >= STALL_S:
            if reading.major_faults - self._near_since[1] >= STALL_FAULTS_PER_S * STALL_S:
                return "oom"
            self._near_since = None
        if self._warnings and share >= self._warnings[0]:
            self._warnings = [later for later in self._warnings if later > share]
            return "checkpoint"
        return None
