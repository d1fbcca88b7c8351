import os

import pytest

from harness.config.compose import Sources, compose
from harness.config.folders import Folders
from harness.errors import Refused
from harness.host.claims import claims
from harness.host.runtimes import machine
from harness.host.runtimes.local import LocalRuntime
from harness.host.slurm import allocation
from harness.host.supervise import deadline
from harness.storage.folder import RunFolder
from harness.util.units import GIB, MIB


@pytest.fixture
def in_job(monkeypatch, tmp_path):
    monkeypatch.setenv("HARNESS_CLAIMS", str(tmp_path / "claims"))

    def enter(job, **variables):
        monkeypatch.setenv("SLURMD_NODENAME", "node")
        for name, value in {"JOB_ID": job, **variables}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


def test_a_job_counts_only_its_own_memory_and_claims(in_job):
    in_job(1, MEM_PER_CPU=1024, CPUS_ON_NODE=2)
    with claims.hold(claims.Demand("first", GIB), LocalRuntime()):
        assert claims.room(LocalRuntime()).free_bytes == GIB - 256 * MIB
        in_job(2)
        assert claims.room(LocalRuntime()).free_bytes == 2 * GIB - 256 * MIB
        with (
            pytest.raises(Refused, match="in this Slurm job"),
            claims.hold(claims.Demand("b", 2 * GIB), LocalRuntime()),
        ):
            pass


def test_an_arrays_task_is_named_alone(in_job):
    in_job(7, ARRAY_JOB_ID=7, ARRAY_TASK_ID=3)
    assert allocation.current().id == "7_3"


def test_cpus_heed_affinity_quotas_and_the_job(in_job, tmp_path):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert machine.cpus() == 1
    finally:
        os.sched_setaffinity(0, before)
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "self").write_text("0::/job/step\n")
    (tmp_path / "job/cpu.max").write_text("250000 100000\n")
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    assert list(machine.cpu_quotas(tmp_path / "self", tmp_path)) == [3]
    in_job(1, CPUS_ON_NODE=1)
    assert machine.cpus() == 1


def test_jobs_that_are_too_short_for_any_progress_are_not_requeued_for_ever(in_job, tmp_path, monkeypatch):
    in_job(1)
    monkeypatch.setattr(allocation.Allocation, "seconds_left", lambda _: 10)
    monkeypatch.setattr(deadline, "requeue", lambda _: True)
    folder = RunFolder(tmp_path)
    folder.spare.mkdir()
    late = deadline.Deadline()
    assert late.has_passed()
    progress = [False, False, True, False, False, False]
    assert [late.go_on(folder, each, print) for each in progress] == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("11h", 39600),
        ("1h30m", 5400),
        ("90 min", 5400),
        ("1.5H", 5400),
        ("1-12:00:00", 129600),
        ("04:00:00", 14400),
    ],
)
def test_a_time_is_read_as_people_and_slurm_write_it(typed, seconds):
    config = compose(["launcher=slurm", f"launcher.time={typed}", f"train.time_limit={typed}"])
    assert config.launcher.time == seconds
    assert config.train.time_limit == seconds


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.time_limit=30"], "needs its units"),
        (["train.time_limit=30:00"], "needs its units"),
        (["launcher.partition=gpu"], "Add launcher=slurm"),
        (["launcher=slurm", "launcher.options=[--mem=4G]"], "budget.memory"),
        (["launcher=slurm", "launcher.options=[--error=e.log]"], "slurm.log"),
        (["runtime=local", "runtime.image=a.sif"], "^In runtime, runtime.image is"),
        (["launcher=slurm", "launcher.options=[-q long]"], "long option"),
    ],
)
def test_a_setting_that_is_unclear_or_would_be_ignored_is_refused(overrides, words):
    with pytest.raises(Refused, match=words):
        compose(overrides)


@pytest.mark.parametrize(
    ("name", "text", "override"),
    [
        ("launcher", "defaults: [slurm, _self_]\ntime: 4:00:00\naccount: 0123\n", "launcher=mine"),
        ("experiment", "launcher:\n  kind: slurm\n  time: 4:00:00\n  account: 0123\n", "+experiment=mine"),
    ],
)
def test_a_file_keeps_a_time_and_an_account_as_typed(tmp_path, name, text, override):
    (tmp_path / name).mkdir()
    (tmp_path / name / "mine.yaml").write_text(text)
    launcher = compose([override], Sources(Folders.find(tmp_path))).launcher
    assert launcher.time == 14400
    assert launcher.account == "0123"


def test_options_of_sbatch_need_no_quotes_and_no_worker_sees_them():
    config = compose(["launcher=slurm", "launcher.options=[--constraint=a100|h100, --exclude=n[1-3],n9]"])
    assert config.launcher.options == ["--constraint=a100|h100", "--exclude=n[1-3],n9"]
    assert config.for_workers() == compose([]).for_workers()
