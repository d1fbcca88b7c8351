"""A worker's memory that the kernel cannot reclaim, without the page cache, and what its level calls for."""

import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

CGROUP_ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
V1_NO_LIMIT = 2**62
_SIZE_LINE = re.compile(rb"\n(Rss\w+|Pss_\w+|VmRSS|VmHWM|VmSize):\s+(\d+)")
FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat
COUNTING_SHARE = 0.1  # of the time, at most, goes to counting the same processes' pages again
SPARE_COUNTING_SHARE = 0.005  # the same, for a trainer and its spare, whose common pages soon settle
LITTLE_SHARED_BYTES = 2**20
LEAST_UNMAPPED_BYTES = 4 * 2**20  # Less may be the kernel's reclaiming a library's pages.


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

    @staticmethod
    def above(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator["Cgroup"]:
        """This process's cgroup and those that hold it, innermost first. Some may be out of sight."""
        for line in membership.read_text().splitlines() if membership.exists() else ():
            _, controllers, path = line.split(":", 2)
            if "memory" in controllers.split(",") or (not controllers and Cgroup.at(root=root).is_v2):
                yield from (Cgroup.at(str(level), root) for level in (Path(path), *Path(path).parents))

    @staticmethod
    def limited(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator["Cgroup"]:
        """Those of `above` that have a memory limit."""
        for cgroup in Cgroup.above(membership, root):
            with suppress(OSError):
                if cgroup.limit_bytes():
                    yield cgroup

    @staticmethod
    def own() -> "Cgroup":
        """Where a worker's cap is set: its container's, or its Slurm step's."""
        return next(Cgroup.limited(), Cgroup.at())

    def read(self) -> Reading:
        stat = self._table("memory.stat")
        if self.is_v2:
            kills = self._table("memory.events")["oom_kill"]
            return Reading(stat["anon"] + stat["shmem"], kills, stat["pgmajfault"])
        kills = self._table("memory.oom_control")["oom_kill"]
        return Reading(stat["total_rss"] + stat["total_shmem"], kills, stat["total_pgmajfault"])

    def limit_bytes(self) -> int | None:
        limit = (self.folder / ("memory.max" if self.is_v2 else "memory.limit_in_bytes")).read_text()
        return None if limit.startswith("max") or int(limit) >= V1_NO_LIMIT else int(limit)

    def _table(self, name: str) -> dict[str, int]:
        words = (self.folder / name).read_text().split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))


class Spikes:
    """Memory that a process took and gave back between two readings.

    Linux marks each process's highest resident size, and lets the mark be reset. Mapped files count in it.
    """

    def __init__(self) -> None:
        self._sizes: dict[int, dict[bytes, int]] = {}  # of each process, at the last reading

    def around(self, read: Callable[[], Reading], processes: Iterable[psutil.Process]) -> tuple[Reading, int]:
        """A reading, and by how much the largest spike since the last one was above it.

        A process may free memory just after it was read. Its size is taken before too, so that counts once.
        """
        pids = [process.pid for process in processes] if sys.platform == "linux" else []
        earlier, reading = _each(pids, "status"), read()
        before = self._sizes
        self._sizes = {}
        largest = 0
        for pid in pids:
            with suppress(OSError, KeyError):
                sizes = _sizes(pid)
                Path(f"/proc/{pid}/clear_refs").write_bytes(b"5")
                self._sizes[pid] = sizes
                unmapped = _unmapped_bytes(before[pid], sizes)
                held = max(sizes[b"VmRSS"], earlier[pid][b"VmRSS"])
                largest = max(largest, sizes[b"VmHWM"] - held - unmapped)
        return reading, largest


def _unmapped_bytes(before: dict[bytes, int], now: dict[bytes, int]) -> int:
    """Returns how much of a process's mark may be files that it has unmapped since the last reading.

    It may have read such a file to its end first, so all of the file's addresses count.
    """
    resident_bytes = max(0, before[b"RssFile"] - now[b"RssFile"])
    if resident_bytes < LEAST_UNMAPPED_BYTES:
        return resident_bytes
    return max(resident_bytes, before[b"VmSize"] - now[b"VmSize"])


class SharedPages:
    """Linux processes' memory, in which a page that several of them map counts once.

    Resident sizes are quick to read, and are right unless there is a fork or shared memory. Then the kernel
    must count each process's share of every page, which takes long for a large one, and so is done now and
    then. New private memory is added at every reading. Pages that a fork copies show at the next count.
    """

    def __init__(self) -> None:
        self._sharers: set[int] = set()
        self._beyond_anon: dict[int, int] = {}  # each process's share at the last count, less its RssAnon
        self._counted_s = self._counting_s = 0.0  # when the last count was, and how long it took

    def used_bytes(self, pids: list[int], now_s: float, settled: Collection[int] = ()) -> int:
        """`settled` are the keeper, its trainer and that one's spare."""
        sizes = _each(pids, "status")
        sharers = _sharers(sizes)
        is_settled = all(pid in settled and sizes[pid][b"RssShmem"] < LITTLE_SHARED_BYTES for pid in sharers)
        due_s = self._counted_s + self._counting_s / (SPARE_COUNTING_SHARE if is_settled else COUNTING_SHARE)
        if sharers and (sharers - self._sharers or now_s >= due_s):
            started_s = time.thread_time()
            shares = _each(sharers, "smaps_rollup")
            self._counted_s, self._counting_s = now_s, time.thread_time() - started_s
            # Again, since a process that ended meanwhile has left its share to those counted after it.
            sizes = _each(pids, "status")
            self._beyond_anon = {
                pid: share[b"Pss_Anon"] + share[b"Pss_Shmem"] - sizes[pid][b"RssAnon"]
                for pid, share in shares.items()
                if pid in sizes
            }
        elif not sharers:
            self._beyond_anon = {}
        self._sharers = sharers
        return sum(
            max(0, size[b"RssAnon"] + min(size[b"RssShmem"], self._beyond_anon.get(pid, size[b"RssShmem"])))
            for pid, size in sizes.items()
        )


_shared_pages = SharedPages()


def read_processes(processes: Iterable[psutil.Process], settled: Collection[int] = ()) -> Reading:
    if sys.platform == "linux":  # psutil does not tell shared memory from mapped files.
        return Reading(_shared_pages.used_bytes([each.pid for each in processes], time.monotonic(), settled))
    used = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            info = process.memory_info()
            used += getattr(info, "private", info.rss)
    return Reading(used)


def _sharers(sizes: dict[int, dict[bytes, int]]) -> set[int]:
    """Those that may have pages in common."""
    forks = set()
    for pid in sizes:
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[6]) & FORKED_WITHOUT_EXEC:
                forks |= {pid, int(fields[1])}  # and its parent
    found = {pid for pid, size in sizes.items() if pid in forks or size[b"RssShmem"]}
    return found if len(found) > 1 else set()


def _each(pids: Iterable[int], table: str) -> dict[int, dict[bytes, int]]:
    """Leaves out a process that has ended, or whose table does not tell anonymous memory apart."""
    found = {}
    for pid in pids:
        with suppress(OSError):
            if (sizes := _sizes(pid, table)).keys() & {b"RssAnon", b"Pss_Anon"}:
                found[pid] = sizes
    return found


def _sizes(pid: int, table: str = "status") -> dict[bytes, int]:
    lines = _SIZE_LINE.findall(Path(f"/proc/{pid}/{table}").read_bytes())
    return {name: 1024 * int(kib) for name, kib in lines}


CHECKPOINT_SHARES = (0.85, 0.95)
NEAR_CAP_SHARE = 0.9
# Close to its cap, a job can evict and reread its own libraries for minutes before the kernel kills it.
STALL_S = 5.0
STALL_FAULTS_PER_S = 20
# Under an enforced cap, a level that is this low and has moved so little for so long is read less often.
CALM_SHARE, CALM_BYTES, CALM_S = 0.75, 8 * 2**20, 1.0


@dataclass
class Pressure:
    cap_bytes: int
    enforced: bool
    peak_bytes: int = 0
    is_calm: bool = False
    _level: tuple[float, int] | None = None  # since when it has stood where
    _warnings: list[float] = field(default_factory=lambda: list(CHECKPOINT_SHARES))
    _near_since: tuple[float, int] | None = None

    def judge(
        self, reading: Reading, now_s: float, spike_bytes: int = 0
    ) -> Literal["checkpoint", "oom"] | None:
        self.peak_bytes = max(self.peak_bytes, reading.used_bytes + spike_bytes)
        share = reading.used_bytes / self.cap_bytes
        if not self._level or abs(reading.used_bytes - self._level[1]) > CALM_BYTES:
            self._level = now_s, reading.used_bytes
        self.is_calm = self.enforced and share < CALM_SHARE and now_s - self._level[0] >= CALM_S
        if reading.oom_kills or share > 1:  # Slurm cannot lower a step's limit, so that is watched too.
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
