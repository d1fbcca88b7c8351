"""Memory that the kernel cannot reclaim: anonymous and shared pages, without the page cache."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")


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


def read_processes(processes: Iterable[psutil.Process]) -> Reading:
    used = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            used += _process_bytes(process)
    return Reading(used)


def _process_bytes(process: psutil.Process) -> int:
    if sys.platform == "linux":  # psutil does not tell shared memory from mapped files.
        lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
        return 1024 * sum(
            int(line.split()[1]) for line in lines if line.startswith((b"RssAnon", b"RssShmem"))
        )
    info = process.memory_info()
    return getattr(info, "private", info.rss)
