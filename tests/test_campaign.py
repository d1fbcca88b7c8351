"""A short fault campaign. docs/benchmarks.md has the full one."""

import random
import subprocess
import sys

import pytest

from bootstrap import ROOT
from campaign import CARTPOLE, COMMON, kinds_for
from faults import FAULTS

STORAGE = [
    "kill in save",
    "kill in restore",
    "flip a bit",
    "cut a file",
    "zero a block",
    "delete a file",
    "full disk",
]
ENDLESS = [*CARTPOLE, *COMMON, f"env.code={ROOT / 'scripts/campaign_envs'}", "runtime=local"]
ENDLESS += ["train.steps=1000000"]


def campaign(root, runtime, workload, kinds, *flags):
    command = [
        sys.executable,
        ROOT / "scripts/campaign.py",
        f"--root={root}",
        f"--faults={len(kinds)}",
        *flags,
    ]
    command += ["--runtimes", runtime, "--workloads", workload, "--kinds", *kinds]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.docker
def test_kills_hangs_and_ooms_in_containers_leave_one_result(tmp_path):
    kinds = kinds_for("dqn-pictures", [name for name in FAULTS if name not in STORAGE])
    done = campaign(tmp_path, "docker", "dqn-pictures", kinds)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED: 5 faults" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.timeout(600)
def test_kills_of_sumos_own_program_leave_one_result(tmp_path):
    done = campaign(tmp_path, "docker", "sumo", ["kill simulator"] * 2, "--steps=900")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED: 2 faults" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_storage_faults_leave_one_result(tmp_path, mount_disk):
    mount_disk(2**24)  # The campaign mounts its own, and this skips if it could not.
    done = campaign(tmp_path, "local", "own-script", STORAGE, "--steps=5000")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED: 7 faults" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the campaign reads /proc")
def test_the_campaign_fails_when_a_piece_of_state_is_left_out(tmp_path):
    done = campaign(tmp_path, "local", "dqn", ["kill in save"], "--forget")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "does not match" in done.stdout, done.stdout + done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the campaign reads /proc")
def test_an_oom_that_is_aimed_at_a_starting_trainer_waits_for_its_env(new_run):
    run = new_run(*ENDLESS, "env.timeout_s=100").start()
    assert run.until(lambda: run.record.get("state") == "running" and run.job("trainer")), run.output
    assert FAULTS["out of memory"](run, random.Random(0)), run.output


@pytest.mark.skipif(sys.platform != "linux", reason="the campaign reads /proc")
def test_an_oom_that_is_ended_as_a_hang_has_not_landed(new_run):
    run = new_run(*ENDLESS, "train.timeout_s=3", "checkpoint.every_steps=100").start()
    assert run.until(lambda: run.record.get("checkpoint_step")), run.output
    run.job("trainer").suspend()
    assert not FAULTS["out of memory"](run, random.Random(0))
    assert [event["kind"] for event in run.events("oom", "hang")] == ["hang"]
