import json
import signal

import pytest

from driver import Sweep, caps_bytes, is_gone, until
from harness.util.units import GIB
from tests.inprocess import Trainer
from tests.support import QUICK, harness, troubled

pytestmark = pytest.mark.docker
SMALL = ["runtime=docker", "budget.memory=768MiB"]
MARKUP = "<script>alert('$x$')</script>"


def alone(tmp_path, *overrides):
    return Trainer(tmp_path / f"alone{len(list(tmp_path.glob('alone*')))}", *overrides).train().result


def test_faults_stay_local_and_caps_stay_within_the_sweeps_memory(new_run, tmp_path):
    env = [*troubled(leak_kib=0), "train.steps=1000", f'env.info_keys=["{MARKUP}"]']
    faults = ["env.kwargs.fault=abort,not_a_number,raise_at_once,leak"]
    sweep = new_run(
        "-m", *env, *faults, *SMALL, "budget.cpus=0.9", "sweep.cpus=4", "sweep.memory=2700MiB", kind=Sweep
    )
    sweep.start()
    held = set()
    sweep.until(lambda: held.add(caps_bytes(sweep.containers())), timeout_s=500, every_s=0.2)
    assert sweep.wait() == 1, sweep.output
    allotment = sweep.record["allotment"]
    table = sweep.table
    assert max(held) == 1.5 * GIB
    assert max(held) <= allotment["memory_bytes"] - allotment["reserve_bytes"]
    assert 0 < sweep.record["own_peak_bytes"] < allotment["reserve_bytes"]
    assert [row["state"] for row in table] == ["done", "failed", "failed", "done"]
    assert "observation[1] is nan" in table[1]["cause"]
    assert "no wheels" in table[2]["cause"]
    assert table[1]["cause"] in sweep.output
    assert int(table[0]["restarts"]) > 0
    assert int(table[3]["restarts"]) > 0
    assert {sweep.job_run(job).result for job in (0, 3)} == {alone(tmp_path, *env)}
    assert sorted(path.name for path in sweep.path.glob("*/")) == ["000", "001", "003", "spare"]

    assert harness("report", sweep.path).returncode == 0
    page = (sweep.path / "report" / "index.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;alert(" in page
    assert "trainer: out of memory" in page
    assert "trainer: crash" in page
    assert "no wheels" in page


@pytest.mark.slow
def test_ctrl_c_and_kill_9_lose_nothing_and_resume_skips_what_is_done(new_run, tmp_path):
    overrides = [*QUICK, "env=cartpole", "checkpoint.every_steps=200"]
    sweep = new_run("-m", *overrides, *SMALL, "train.steps=300,9000", "sweep.cpus=1", kind=Sweep).start()
    short = sweep.job_run(0)
    long = sweep.job_run(1)
    assert sweep.until(lambda: long.events("checkpoint")), sweep.output
    processes = sweep.processes()
    sweep.supervisor.send_signal(signal.SIGINT)
    assert sweep.wait() == 130, sweep.output
    assert sweep.containers() == [], sweep.output
    until(lambda: all(map(is_gone, processes)), timeout_s=10)
    assert long.events("checkpoint")[-1]["reason"] in ("stop", "schedule")
    assert sweep.table[1]["state"] == "stopped"

    stopped_at = long.record["checkpoint_step"]
    assert sweep.resume().until(lambda: long.record["checkpoint_step"] > stopped_at), sweep.output
    scratch = sweep.record["scratch"]
    processes = sweep.processes()
    for process in processes:
        process.kill()
    until(lambda: all(map(is_gone, processes)))
    assert json.loads(harness("status", sweep.path, "--json").stdout)["state"] == "stopped"

    assert sweep.resume("sweep.memory=2GiB").wait() == 0, sweep.output
    assert short.record["restarts"] == 0
    assert long.record["restarts"] == 2
    assert not tmp_path.joinpath(scratch).exists()
    assert long.result == alone(tmp_path, *overrides, "train.steps=9000")
    assert harness("resume", sweep.path).returncode == 0
    assert harness("verify", sweep.path).returncode == 0


@pytest.mark.slow
def test_two_sweeps_and_a_run_stay_within_the_machine_together(new_run, own_machine):
    own_machine("3072MiB")  # Two reserves and one job, or one reserve and two jobs.
    job = [*QUICK, "env=cartpole", "train.steps=10", "runtime=docker", "budget.memory=1GiB"]
    sweeps = [new_run("-m", *job, "seed=1", "sweep.memory=2GiB", kind=Sweep).start() for _ in range(2)]
    assert until(lambda: any(sweep.containers() or not sweep.alive for sweep in sweeps))
    refused = harness(*job, "budget.memory=2GiB", f"run.root={sweeps[0].path.parent}")
    assert refused.returncode == 2
    assert "Other runs hold" in refused.stderr
    held = set()

    def note_caps_until_both_end():
        held.add(sum(caps_bytes(sweep.containers()) for sweep in sweeps))
        return not any(sweep.alive for sweep in sweeps)

    until(note_caps_until_both_end)
    assert [sweep.wait() for sweep in sweeps] == [0, 0], [sweep.output for sweep in sweeps]
    assert max(held) + sum(sweep.record["allotment"]["reserve_bytes"] for sweep in sweeps) <= 3072 * 2**20
    assert "Other runs hold" in "".join(sweep.output for sweep in sweeps)
