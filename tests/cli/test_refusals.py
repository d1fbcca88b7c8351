"""What cannot work is refused before training: exit code 2, the numbers and the remedy, and no run folder."""

import json
import re
import subprocess

import pytest

from harness.util.units import MIB
from tests.support import ENVS, QUICK, harness

CARTPOLE = [*QUICK, "env=cartpole", "runtime=local", "env.sidecar=true"]
NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}


def refusal(root, *arguments, **options):
    done = harness(f"run.root={root}", *arguments, **options)
    lines = [line for line in done.stderr.splitlines() if not line.startswith("The whole log is ")]
    assert done.returncode == 2, done.stderr
    assert len(lines) == 1, done.stderr
    assert not list(root.glob("*/run.json"))
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["agent.gama=0.9"], "Did you mean agent.gamma"),
        (["--debug", "-m"], "--debug is for one run"),
        (["--bogus"], "Unrecognized arguments"),
        (["run.path_limit=60"], r"make a path of \d+, and the limit is 60"),
        ([*CARTPOLE, "budget.memory=9TiB"], "is more than the .* that is free.*set budget.memory="),
        (
            [*CARTPOLE, "budget.disk=2MiB"],
            r"may need [\d.]+ MiB, and budget.disk is 2.0 MiB.*Set budget.disk=\d+MiB",
        ),
        (["runtime=local", "env=gym", f"env.code={ENVS}", "env.id=shapes:FourValues"], "Return five"),
        (["runtime=local", "env=carla"], "needs Docker.*env.server.address"),
    ],
    ids=[
        "typo",
        "debug of a sweep",
        "flag",
        "long root",
        "more than is free",
        "disk budget",
        "old API",
        "server",
    ],
)
def test_a_run_that_cannot_work_is_refused(tmp_path, arguments, message):
    assert re.search(message, refusal(tmp_path, *arguments))


def test_too_small_a_budget_is_refused_with_one_that_works(tmp_path):
    enough = re.search(
        r"needs \d+ MiB.*Set (budget.memory=\w+)", refusal(tmp_path, *CARTPOLE, "budget.memory=300MiB")
    )[1]
    done = harness("plan", "--json", *CARTPOLE, enough, f"run.root={tmp_path}/new")
    plan = json.loads(done.stdout)
    assert plan["trainer_bytes"] + plan["sim_bytes"] == plan["memory_bytes"]
    assert plan["predicted_peak_bytes"] < plan["memory_bytes"]
    assert "probe" not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_small_disk_and_a_read_only_one_are_refused(mount_disk):
    disk = mount_disk(16 * MIB)
    message = refusal(disk, *CARTPOLE, "replay.capacity=1e6", "train.steps=1e6")
    assert re.search(r"may need [\d.]+ MiB, and only [\d.]+ MiB is free.*lower replay.capacity", message)
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    assert "Read-only file system. Set run.root" in refusal(disk, *CARTPOLE)


def test_with_no_engine_auto_falls_back_and_says_why_but_docker_refuses(tmp_path):
    assert "runtime=local" in refusal(tmp_path, *CARTPOLE, "runtime=docker", environment=NO_ENGINE)
    done = harness("plan", *CARTPOLE, "runtime=auto", f"run.root={tmp_path}", environment=NO_ENGINE)
    assert done.returncode == 0
    assert re.search("No Docker engine answers.*\n.*falling back.*watched, not enforced", done.stdout)
