import mmap
import subprocess
import sys

import psutil
import pytest

from driver import until
from harness.util.units import MIB
from harness.worker.keeper import memory
from harness.worker.keeper.memory import SharedPages, Spikes

# 191 MiB and four forks. For each line of input, one of the forks does what it says.
FORKS = """
import mmap, os, sys
def fill(pages):
    for start in range(0, len(pages), mmap.PAGESIZE):
        pages[start] = 1
    return pages
inherited, shared = fill(mmap.mmap(-1, 191 * 2**20, mmap.MAP_PRIVATE)), mmap.mmap(-1, 100 * 2**20)
orders = []
for _ in range(4):
    reader, writer = os.pipe()
    orders.append(writer)
    if not os.fork():
        for each in orders:
            os.close(each)
        while order := os.read(reader, 1):
            if order in b"nf":
                new = mmap.mmap(-1, 100 * 2**20, mmap.MAP_PRIVATE)
            if order != b"f":
                fill(inherited if order == b"c" else shared if order == b"s" else new)
            print(flush=True)
        os._exit(0)
print(flush=True)
for number, line in enumerate(sys.stdin):
    os.write(orders[number % 4], line[0].encode())
"""


class Forks:
    def __init__(self, parent):
        self._parent = parent
        parent.stdout.readline()
        self.processes = [psutil.Process(parent.pid), *psutil.Process(parent.pid).children()]
        self._pages = SharedPages()

    def do(self, order):
        print(order, file=self._parent.stdin, flush=True)
        self._parent.stdout.readline()

    def mebibytes(self, now_s):
        return self._pages.used_bytes([each.pid for each in self.processes], now_s) / MIB


@pytest.fixture
def forks():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKS], text=True, **pipes) as parent:
        yield Forks(parent)


@pytest.fixture
def counts(monkeypatch):
    """The processes whose pages the kernel was asked to walk."""
    walked = []
    real = memory._sizes

    def sizes(pid, table):
        if table == "smaps_rollup":
            walked.append(pid)
        return real(pid, table)

    monkeypatch.setattr(memory, "_sizes", sizes)
    return walked


def about(mebibytes):
    return pytest.approx(mebibytes + 10, abs=10)  # with the interpreters


def test_idle_forks_add_nothing(forks):
    assert len(forks.processes) == 5
    assert memory.read_processes(forks.processes).used_bytes / MIB == about(191)


def test_new_memory_shows_at_once_and_copied_pages_at_the_next_count(forks, counts):
    assert forks.mebibytes(now_s=0) == about(191)
    forks.do("new")
    assert forks.mebibytes(now_s=0) == about(291)
    assert len(counts) == 5
    forks.do("copy")
    assert forks.mebibytes(now_s=60) == about(482)
    assert len(counts) == 10


def test_shared_memory_counts_once_also_between_counts(forks):
    forks.do("share")
    assert forks.mebibytes(now_s=0) == about(291)
    for _ in range(3):
        forks.do("share")
    assert forks.mebibytes(now_s=0) == about(291)
    assert forks.mebibytes(now_s=60) == about(291)


def test_forks_that_end_during_a_count_add_nothing(forks, monkeypatch):
    real = memory._sizes

    def sizes(pid, table):
        found = real(pid, table)
        if table == "smaps_rollup" and pid != forks.processes[0].pid:
            fork = psutil.Process(pid)
            fork.kill()
            until(lambda: fork.status() == psutil.STATUS_ZOMBIE)
        return found

    monkeypatch.setattr(memory, "_sizes", sizes)
    assert forks.mebibytes(now_s=0) < 211
    assert forks.mebibytes(now_s=0) == about(191)


@pytest.mark.parametrize(("before", "during", "after_mib"), [("new", "free", 191), ("free", "new", 591)])
def test_memory_that_comes_or_goes_during_a_count_moves_no_share(
    forks, monkeypatch, before, during, after_mib
):
    real = memory._sizes

    def sizes(pid, table):
        found = real(pid, table)
        if table == "smaps_rollup":
            counted.append(pid)
            if len(counted) == len(forks.processes):
                for _ in range(4):
                    forks.do(during)
        return found

    counted = []
    for _ in range(4):
        forks.do(before)
    monkeypatch.setattr(memory, "_sizes", sizes)
    assert forks.mebibytes(now_s=0) == about(after_mib)


def test_processes_that_share_nothing_are_never_walked(forks, counts):
    assert memory.read_processes([psutil.Process(), forks.processes[0]]).used_bytes > 191 * MIB
    assert counts == []


def filled(size_bytes):
    pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    pages[:: mmap.PAGESIZE] = bytes(size_bytes // mmap.PAGESIZE)
    return pages


def read_ours():
    return memory.read_processes([psutil.Process()])


def test_a_spike_that_is_over_before_the_next_reading_is_still_seen():
    spikes = Spikes()
    us = [psutil.Process()]
    spikes.around(read_ours, us)
    filled(200 * MIB).close()
    assert 190 * MIB < spikes.around(read_ours, us)[1] < 210 * MIB
    assert spikes.around(read_ours, us)[1] < 10 * MIB


def test_a_mapped_file_that_is_read_to_its_end_and_closed_is_no_spike(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(100 * MIB))
    spikes = Spikes()
    us = [psutil.Process()]
    with (
        (tmp_path / "weights").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as pages,
    ):
        assert not any(pages[: 20 * MIB : mmap.PAGESIZE])
        spikes.around(read_ours, us)
        assert not any(pages[:: mmap.PAGESIZE])
    assert spikes.around(read_ours, us)[1] < 10 * MIB


def test_memory_that_is_freed_just_after_a_reading_counts_once():
    spikes = Spikes()
    us = [psutil.Process()]
    before, _ = spikes.around(read_ours, us)
    pages = filled(200 * MIB)

    def read_and_free():
        with pages:
            return read_ours()

    reading, spike_bytes = spikes.around(read_and_free, us)
    assert 190 * MIB < reading.used_bytes + spike_bytes - before.used_bytes < 210 * MIB
