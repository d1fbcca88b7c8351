import os
import subprocess
import sys

import pytest

from harness.errors import Refused
from harness.host.claims import claims
from harness.host.claims.claims import Demand
from harness.host.runtimes.local import LocalRuntime
from harness.util.units import GIB

HOLDER = """
from harness.host.claims import claims
from harness.host.runtimes.local import LocalRuntime
with claims.hold(claims.Demand("another terminal", 2 * 2**30), LocalRuntime()):
    print("held", flush=True)
    input()
"""


class Machine(LocalRuntime):
    available = 8 * GIB

    def free_bytes(self):
        return self.available


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, GPU-a, 8192, 580.1, One'; echo '1, GPU-b, [N/A], 580.1, Two, big'\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_another_processs_cap_counts_until_it_is_killed(own_machine, tmp_path):
    own_machine("3GiB")
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(Refused, match=r"1.00 GiB is free. Other runs hold 2.00 GiB: another terminal"):
            claims.hold(Demand("ours", 2 * GIB), Machine()).__enter__()
        reasons = []

        def kill_the_holder(reason):
            reasons.append(reason)
            holder.kill()

        with claims.hold(Demand("ours", 2 * GIB), Machine(), kill_the_holder):
            assert claims.room(Machine()).free_bytes == GIB
    assert "another terminal" in reasons[0]
    assert not list((tmp_path / "claims").glob("claim-*"))


def test_memory_in_use_is_not_counted_twice(own_machine):
    own_machine("64GiB")
    machine = Machine()
    with claims.hold(Demand("first", 4 * GIB), machine) as claim:
        assert claims.room(machine).free_bytes == 4 * GIB
        machine.available -= 3 * GIB
        claim.note_use(3 * GIB)
        assert claims.room(machine).free_bytes == 4 * GIB
        assert claims.room(machine).unheld_bytes == 8 * GIB


def test_each_gpu_goes_to_one_run(own_machine, two_gpus, monkeypatch):
    own_machine("8GiB")
    demand = Demand("run", GIB, gpus=1)
    with claims.hold(demand, Machine()) as first, claims.hold(demand, Machine()) as second:
        assert first.gpus == ("GPU-a",)
        assert second.gpus == ("GPU-b",)
        with pytest.raises(Refused, match="all are held"):
            claims.hold(demand, Machine()).__enter__()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with claims.hold(demand, Machine()) as only:
        assert only.gpus == ("GPU-b",)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refused, match=r"lists 0 .*budget\.gpus=0"):
        claims.hold(demand, Machine()).__enter__()
