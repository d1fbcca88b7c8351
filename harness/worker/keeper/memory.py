"""Measures a worker's memory that the kernel cannot reclaim, which leaves out the page cache."""

import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
V1_NO_LIMIT = 2**62
_SIZE_LINE = re.compile(rb"\n(Rss\w+|Pss_\w+|Anonymous|VmRSS|VmHWM|VmSize):\s+(\d+)")
FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat
COUNTING_SHARE = 0.1  # of the time, at most, goes to counting the same processes' pages again
SPARE_COUNTING_SHARE = 0.005  # the same, for a trainer and its spare, whose common pages soon settle
LITTLE_SHARED_BYTES = 2**20
LEAST_UNMAPPED_BYTES = 4 * 2**20  # Less may be the kernel's reclaiming a library's pages.

Sizes = dict[bytes, int]  # of one process, in bytes, by their names in /proc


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
        """Returns the cgroup at a path. Inside a container, the top of the tree is the container's own."""
        is_v2 = (root / "cgroup.controllers").exists()
        top = root if is_v2 else root / "memory"
        return Cgroup(top / path.lstrip("/"), is_v2)

    @staticmethod
    def above(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator["Cgroup"]:
        """Yields this process's cgroup and those that hold it, innermost first. Some may be out of sight."""
        if not membership.exists():
            return
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if "memory" in controllers.split(",") or (not controllers and Cgroup.at(root=root).is_v2):
                for level in (Path(path), *Path(path).parents):
                    yield Cgroup.at(str(level), root)

    @staticmethod
    def limited(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> Iterator["Cgroup"]:
        """Yields those of `above` that have a memory limit."""
        for cgroup in Cgroup.above(membership, root):
            with suppress(OSError):
                if cgroup.limit_bytes():
                    yield cgroup

    @staticmethod
    def own() -> "Cgroup":
        """Returns the cgroup in which a worker's cap is set: its container's, or its Slurm step's."""
        return next(Cgroup.limited(), Cgroup.at())

    def read(self) -> Reading:
        stat = self._table("memory.stat")
        if self.is_v2:
            kills = self._table("memory.events")["oom_kill"]
            return Reading(stat["anon"] + stat["shmem"], kills, stat["pgmajfault"])
        kills = self._table("memory.oom_control")["oom_kill"]
        return Reading(stat["total_rss"] + stat["total_shmem"], kills, stat["total_pgmajfault"])

    def limit_bytes(self) -> int | None:
        name = "memory.max" if self.is_v2 else "memory.limit_in_bytes"
        limit = (self.folder / name).read_text()
        if limit.startswith("max") or int(limit) >= V1_NO_LIMIT:
            return None
        return int(limit)

    def _table(self, name: str) -> dict[str, int]:
        words = (self.folder / name).read_text().split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))


class Spikes:
    """Finds memory that a process took and gave back between two readings.

    Linux marks each process's highest resident size, and lets the mark be reset. Mapped files count in it.
    """

    def __init__(self) -> None:
        self._sizes: dict[int, Sizes] = {}  # of each process, at the last reading

    def around(self, read: Callable[[], Reading], processes: Iterable[psutil.Process]) -> tuple[Reading, int]:
        """Returns a reading, and by how much the largest spike since the last one was above it.

        A process may free memory just after it was read. Its size is taken before too, so that counts once.
        """
        pids = [process.pid for process in processes] if sys.platform == "linux" else []
        earlier = _sizes_of_each(pids, "status")
        reading = read()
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


def _unmapped_bytes(before: Sizes, now: Sizes) -> int:
    """Returns how much of a process's mark may be files that it has unmapped since the last reading.

    It may have read such a file to its end first, so all of the file's addresses count.
    """
    resident_bytes = max(0, before[b"RssFile"] - now[b"RssFile"])
    if resident_bytes < LEAST_UNMAPPED_BYTES:
        return resident_bytes
    return max(resident_bytes, before[b"VmSize"] - now[b"VmSize"])


class SharedPages:
    """Measures Linux processes' memory, in which a page that several of them map counts once.

    Resident sizes are quick to read, and are right unless there is a fork or shared memory. Then the kernel
    must count each process's share of every page, which takes long for a large one, and so is done now and
    then. New private memory is added at every reading. Pages that a fork copies show at the next count.
    """

    def __init__(self) -> None:
        self._sharers: set[int] = set()
        self._beyond_anon: dict[int, int] = {}  # each process's share at the last count, less its RssAnon
        self._counted_s = 0.0  # when the last count was
        self._counting_s = 0.0  # how long it took

    def used_bytes(self, pids: list[int], now_s: float, settled: Collection[int] = ()) -> int:
        """Returns what these processes use together. `settled` are a keeper, its trainer and its spare."""
        sizes = _sizes_of_each(pids, "status")
        sharers = _sharers(sizes)
        is_settled = all(pid in settled and sizes[pid][b"RssShmem"] < LITTLE_SHARED_BYTES for pid in sharers)
        time_share = SPARE_COUNTING_SHARE if is_settled else COUNTING_SHARE
        is_due = now_s >= self._counted_s + self._counting_s / time_share
        if not sharers:
            self._beyond_anon = {}
        elif is_due or sharers - self._sharers:
            sizes = self._count(pids, sharers, now_s)
        self._sharers = sharers

        used_bytes = 0
        for pid, size in sizes.items():
            shared_bytes = size[b"RssShmem"]
            beyond_anon = min(shared_bytes, self._beyond_anon.get(pid, shared_bytes))
            used_bytes += max(0, size[b"RssAnon"] + beyond_anon)
        return used_bytes

    def _count(self, pids: list[int], sharers: set[int], now_s: float) -> dict[int, Sizes]:
        """Has the kernel count the sharers' pages, and returns all the processes' sizes after that."""
        started_s = time.thread_time()
        shares = _sizes_of_each(sharers, "smaps_rollup")
        self._counted_s = now_s
        self._counting_s = time.thread_time() - started_s
        # Again, since a process that ended meanwhile has left its share to those counted after it.
        sizes = _sizes_of_each(pids, "status")
        # All three are from one table, or memory that came or went between two would pass for shared.
        self._beyond_anon = {
            pid: share[b"Pss_Anon"] + share[b"Pss_Shmem"] - share[b"Anonymous"]
            for pid, share in shares.items()
            if pid in sizes
        }
        return sizes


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


def _sharers(sizes: dict[int, Sizes]) -> set[int]:
    """Returns the processes that may have pages in common."""
    forks = set()
    for pid in sizes:
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            parent = int(fields[1])
            flags = int(fields[6])
            if flags & FORKED_WITHOUT_EXEC:
                forks |= {pid, parent}
    found = {pid for pid, size in sizes.items() if pid in forks or size[b"RssShmem"]}
    return found if len(found) > 1 else set()


def _sizes_of_each(pids: Iterable[int], table: str) -> dict[int, Sizes]:
    """Returns the sizes of each process that is still there, and whose table shows its anonymous memory."""
    found = {}
    for pid in pids:
        with suppress(OSError):
            sizes = _sizes(pid, table)
            if b"RssAnon" in sizes or b"Pss_Anon" in sizes:
                found[pid] = sizes
    return found


def _sizes(pid: int, table: str = "status") -> Sizes:
    lines = _SIZE_LINE.findall(Path(f"/proc/{pid}/{table}").read_bytes())
    return {name: 1024 * int(kib) for name, kib in lines}
