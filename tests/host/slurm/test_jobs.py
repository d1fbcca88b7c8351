"""On a real Slurm. Those that wait for its time limits, of a minute at least, are slow."""

import json
import shlex
import sys

import pytest

from bootstrap import ROOT
from driver import Run, Sweep, until
from harness import api
from harness.util.units import parse_bytes
from tests.support import CARTPOLE, troubled

SENT = ["launcher=slurm", "budget=auto"]
ENDLESS = ["train.steps=100000000", "replay.capacity=1000", "checkpoint.every_steps=1000000"]
HOSTILE = 'it\'s %j $(touch owned) `touch owned`; "x" é'


def alone(tmp_path, *overrides):
    done = api.train([*overrides, "runtime=local", f"run.root={tmp_path}/alone"])
    assert done.state == "done"
    return Run(done.path).result


def trains_past(run, step):
    """Waits until the run is training beyond this step, and returns the step that it has reached."""
    until(lambda: run.record.get("state") == "running" and run.record["steps"] > step)
    return run.record["steps"]


def test_a_sent_run_is_requeued_at_a_signal_stopped_and_sent_again_with_one_result(slurm, login, tmp_path):
    run = Run(tmp_path / HOSTILE / "run")
    config = [*CARTPOLE, "env.sidecar=true", "eval.every_steps=0"]
    command = [
        *config,
        *ENDLESS,
        *SENT,
        f"run.root={run.path.parent}",
        "run.name=run",
        "run.if_exists=resume",
    ]
    assert "Caps: nobody enforces them" in login(*command, "launcher.time=2h", "launcher.account=007")
    (job,) = slurm.jobs()
    memory, *rest = slurm.ask("squeue", "--noheader", "--format=%m %l %a").split()
    assert parse_bytes(memory) == run.record["plan"]["memory_bytes"] + 2**28
    assert rest == ["2:00:00", "007"]
    assert "Nothing more was sent" in login("resume", run.path)
    assert "first stop it" in login("resume", run.path, "train.retries=5", code=2)

    trains_past(run, 300)
    slurm.ask("scancel", "--full", "--signal=USR1", job)
    until(lambda: run.events("resume"))
    assert run.events("resume")[0]["step"] == run.events("stopped")[0]["step"]
    assert run.events("unsaved") == []
    assert json.loads(login("status", run.path, "--json"))["slurm_job"] == job
    assert "is stopped at step" in login("stop", run.path)
    assert slurm.jobs() == {}

    steps = run.record["steps"] + 200
    before = (run.path / "config.yaml").read_bytes()
    assert "may take 1-00:00:00 at most" in login("resume", run.path, "launcher.time=3d", code=2)
    assert (run.path / "config.yaml").read_bytes() == before
    login("resume", run.path, f"train.steps={steps}", "launcher.options=--hold")
    assert json.loads(login("status", run.path, "--json"))["state"] == "queued"
    login("stop", run.path)
    assert slurm.jobs() == {}
    assert run.record["starts"] == 2
    login("resume", run.path, "launcher.options=[]")
    until(lambda: not slurm.jobs())
    assert run.result == alone(tmp_path, *config, f"train.steps={steps}", "env.sidecar=false")
    assert "It is done" in (run.path / "slurm.log").read_text()
    assert list(tmp_path.rglob("owned")) + list(ROOT.glob("owned")) == []


@pytest.mark.slow
def test_two_jobs_of_a_sweep_share_a_node_and_the_last_writes_the_table(slurm, login, tmp_path):
    sweep = Sweep(tmp_path / "runs/grid")
    assert "Invalid partition" in login("-m", *CARTPOLE, *SENT, "launcher.partition=none", code=2)
    assert not (tmp_path / "runs").exists()
    login("-m", *CARTPOLE, *ENDLESS, *SENT, "seed=1,2,3", "run.name=grid")
    for number in (0, 1):
        trains_past(sweep.job_run(number), 0)
    found = json.loads(login("status", sweep.path, "--json"))
    assert [job["state"] for job in found["jobs"]] == ["running", "running", "queued"]
    login("stop", sweep.path)
    assert [row["state"] for row in sweep.table] == ["stopped", "stopped", "waiting"]
    assert slurm.jobs() == {}

    login("resume", sweep.path, "launcher.partition=none", code=2)
    login("resume", sweep.path, f"train.steps={max(int(row['steps']) for row in sweep.table) + 100}")
    until(lambda: not slurm.jobs())
    assert sweep.record["state"] == "done"
    assert [row["state"] for row in sweep.table] == ["done"] * 3


@pytest.mark.slow
def test_a_searchs_trials_are_jobs_that_choose_their_points_and_prune_themselves(slurm, login, tmp_path):
    search = Sweep(tmp_path / "runs/s")
    space = "search.space={agent.lr: {low: 0.00001, high: 0.01, log: true}}"
    login("search", *CARTPOLE, *SENT, space, "train.steps=30000", "search.trials=6", "run.name=s")
    until(lambda: not slurm.jobs(), 550, 1)
    assert {row["state"] for row in search.table} == {"done", "pruned"}
    assert search.record["state"] == "done"
    assert len({row["overrides"] for row in search.table}) == 6
    assert "kind: here" in (search.path / "best.yaml").read_text()


@pytest.mark.slow
def test_a_probe_that_needs_a_gpu_is_a_job_whose_refusal_comes_back(slurm, login):
    said = login("plan", *CARTPOLE, *SENT, "budget.gpus=1", code=2)
    assert "runs as Slurm job 2" in said, said
    assert "nvidia-smi lists 0" in said, said
    assert "gres:gpu:1" in slurm.ask("scontrol", "show", "job", 2).replace("gres/gpu", "gres:gpu")


@pytest.mark.slow
def test_a_users_own_script_stops_before_its_limit_goes_on_and_stays_cancelled(slurm, tmp_path):
    words = [sys.executable, "-m", "harness", *CARTPOLE, *ENDLESS, "runtime=local", "budget=auto"]
    script = tmp_path / "job.sh"
    script.write_text(f"#!/bin/sh\nexec {shlex.join(words)} run.if_exists=resume\n")
    job = slurm.ask("sbatch", "--parsable", "--time=1", "--mem=1500M", f"--chdir={tmp_path}", script)
    run = Run(until(lambda: list(tmp_path.glob("runs/*")))[0])
    until(lambda: run.events("resume"))
    assert "near its time limit" in run.events("stopped")[0]["message"]
    assert run.record["plan"]["memory_bytes"] < 1500 * 2**20
    trains_past(run, run.events("resume")[0]["step"])
    slurm.ask("scancel", job)
    until(lambda: not slurm.jobs())
    assert run.record["state"] == "stopped"
    assert run.record["starts"] == 2
    assert run.events("unsaved") == []
    assert "DUE TO TIME LIMIT" not in (tmp_path / f"slurm-{job}.out").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sent", "own script", "own script's sweep"])
def test_a_preempted_job_saves_and_is_found_by_status_and_stop(slurm, login, tmp_path, how):
    words = [*CARTPOLE, *ENDLESS, "run.name=it", "run.if_exists=resume"]
    run = Run(tmp_path / "runs/it")
    if how == "sent":
        login(*words, *SENT)
    else:
        words += ["runtime=local", "budget=small"]
        if "sweep" in how:
            words.append("-m")
        script = f"--wrap=exec {shlex.join([sys.executable, '-m', 'harness', *words])}"
        slurm.ask("sbatch", "--job-name=a|b c", "--mem=4G", f"--chdir={tmp_path}", script)
    (job,) = slurm.jobs()
    trained = Sweep(run.path).job_run(0) if "sweep" in how else run
    step = trains_past(trained, 100)
    urgent = ["--partition=urgent", "--cpus-per-task=2", "--mem=100M", "--output=/dev/null"]
    slurm.ask("sbatch", *urgent, "--wrap=sleep 600")
    until(lambda: slurm.jobs()[job] == "PENDING")
    found = json.loads(login("status", run.path, "--json"))
    assert found["state"] == "queued"
    assert found["slurm_job"] == job
    assert trained.record["checkpoint_step"] >= step
    assert "Nothing more was sent" in login("resume", run.path)
    assert "it is stopped" in login("stop", run.path)
    assert job not in slurm.jobs()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("partition", "seeds"), [("main", 3), ("spare", 1)])
def test_jobs_that_time_out_twice_and_are_preempted_end_with_the_weights_that_each_gets_alone(
    slurm, login, tmp_path, partition, seeds
):
    """Slurm itself requeues what it preempts in `main`, and cancels that in `spare`."""
    sweep = Sweep(tmp_path / "runs/grid")
    config = [*troubled(), "train.steps=5000", "eval.every_steps=0"]
    slow = ["env.wrappers=[troubled.Slow]", f"launcher.partition={partition}", "launcher.time=1m"]
    login("-m", *config, *SENT, *slow, f"seed=range({seeds})", "run.name=grid")
    trains_past(sweep.job_run(0), 200)
    slurm.ask(
        "sbatch", "--partition=urgent", "--cpus-per-task=2", "--mem=100M", "--output=/dev/null", "--wrap=true"
    )
    until(lambda: not slurm.jobs(), 800, 1)
    assert "preempted JobId=" in (slurm.folder / "slurmctld.log").read_text()
    assert sweep.record["state"] == "done", (sweep.path / "slurm.log").read_text()
    for seed in range(seeds):
        job = sweep.job_run(seed)
        assert sum("time limit" in event["message"] for event in job.events("stopped")) >= 2
        assert job.result == alone(tmp_path, *config, f"seed={seed}")
