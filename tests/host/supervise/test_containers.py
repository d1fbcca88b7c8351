"""Real containers, and the kernel's real OOM killer."""

import json
import os
import re
import signal

import pytest

from driver import is_gone
from harness.util import seeds
from harness.util.units import MIB
from harness.worker.protocol import version
from tests.support import ENVS, QUICK, harness, troubled

pytestmark = pytest.mark.docker
DOCKER = ["runtime=docker", "budget.memory=900MiB", "train.steps=2000"]


def test_the_main_job_is_confined_stops_on_ctrl_c_and_resumes(new_run):
    run = new_run("agent=dqn", "env=carla_stub", "train.steps=1400", "budget.cpus=1.5").start()
    assert run.until(lambda: run.events("start") and run.record["steps"]), run.output
    containers = {each.labels["harness.role"]: each for each in run.containers()}
    workers = run.workers()
    run.supervisor.send_signal(signal.SIGINT)
    assert run.wait() == 130

    assert run.containers() == []
    assert all(map(is_gone, workers))
    assert run.record["state"] == "stopped"
    assert run.record["steps"] == run.events("checkpoint")[-1]["step"] > 0
    trainer = containers["trainer"].attrs["HostConfig"]
    sim = containers["sim"].attrs["HostConfig"]
    assert trainer["Memory"] + sim["Memory"] == 4096 * MIB
    assert trainer["NetworkMode"] == "none"
    assert sim["NetworkMode"] == f"container:{containers['trainer'].id}"
    assert [(mount["Source"], mount["RW"]) for mount in containers["trainer"].attrs["Mounts"]] == [
        (str(run.path), True)
    ]
    assert containers["sim"].attrs["Mounts"] == []
    for container in containers.values():
        limits = container.attrs["HostConfig"]
        assert limits["MemorySwap"] == limits["Memory"]
        assert limits["NanoCpus"] == 15 * 10**8
        assert limits["CapDrop"] == ["ALL"]
        assert limits["CapAdd"] is None
        assert limits["ReadonlyRootfs"] is True
        assert container.attrs["Config"]["User"] == f"{os.getuid()}:{os.getgid()}"
        assert container.labels["harness.run"] == run.path.name

    assert run.resume().wait() == 0, run.output
    record = run.record
    assert record["state"] == "done"
    assert record["steps"] == 1400
    assert record["restarts"] == 1
    assert record["exact"] is True
    assert 0.75 < record["peak_bytes"] / record["plan"]["predicted_peak_bytes"] <= 1
    left_on_auto = re.findall(r"(\w+): auto", (run.path / "config.yaml").read_text())
    assert left_on_auto == ["compiled", "channels", "picture_scale", "torch"]
    assert "Deprecat" not in run.output
    assert json.loads(harness("verify", run.path, "--json").stdout)["ok"]


def test_a_trainer_that_the_kernel_kills_recovers_to_the_same_weights(new_run):
    leaky = new_run(*troubled(leak_kib=380), *DOCKER)
    steady = new_run(*troubled(leak_kib=380), *DOCKER)
    assert leaky.start().wait() == 0, leaky.output
    assert [event["role"] for event in leaky.events("oom", "crash")] == ["trainer"]
    assert "near the memory cap" in [event["reason"] for event in leaky.events("checkpoint")]
    assert steady.start("budget.memory=2GiB", "checkpoint.every_steps=300").wait() == 0
    assert leaky.record["restarts"] == 1
    assert steady.record["restarts"] == 0
    assert leaky.result == steady.result


def test_a_childs_oom_counts_though_its_parent_lives(new_run):
    run = new_run(*troubled(fault="greedy_child"), *DOCKER, "env.sidecar=true", "budget.memory=1GiB").start()
    assert run.wait() == 0, run.output
    assert [(event["kind"], event["role"]) for event in run.events("oom", "crash")] == [("oom", "sim")] * 2


@pytest.mark.slow
def test_a_starved_sidecar_gets_more_of_the_budget_or_else_a_diagnosis(new_run):
    greedy = troubled(fault="greed", at=seeds.derive(0, seeds.Stream.EPISODES, 20))
    run = new_run(*greedy, *DOCKER, "env.sidecar=true", "budget.memory=1GiB", "train.steps=600")
    assert run.start().wait() == 1
    assert "the simulator's sidecar ran out of memory at its cap of" in run.output
    assert "budget.memory=2GiB" in run.record["message"]
    assert run.record["state"] == "failed"
    assert run.containers() == []

    assert run.resume("budget.memory=2GiB").wait() == 0, run.output
    adapted = run.events("adapt")[-1]
    assert adapted["sim_bytes"] == 512 * MIB
    assert adapted["trainer_bytes"] == 1536 * MIB
    assert run.record["restarts"] == 1
    assert run.record["exact"] is True


def test_data_is_read_only_and_a_run_whose_image_is_gone_names_the_change(new_run, tmp_path, engine):
    data = tmp_path / "data"
    data.mkdir()
    (data / "track.txt").write_text("oval")
    env = [
        "env=gym",
        f"env.code={ENVS}",
        "env.id=shapes:Confined",
        f"env.data='{data}'",
        f"env.kwargs.data='{data}'",
    ]
    run = new_run(*QUICK, *env, *DOCKER, "train.steps=100")
    assert run.start().wait() == 0, run.output
    record = run.record
    assert record["provenance"]["setting"]["image"] == engine.image_id
    assert version.is_spoken_by(engine.client.images.get(engine.image_id).labels)
    record["provenance"]["setting"]["image"] = "sha256:" + "0" * 64
    (run.path / "run.json").write_text(json.dumps(record))
    assert run.resume("train.steps=200").wait() == 0, run.output
    assert "is gone" in run.output
    assert list(run.events("changed")[0]["changes"]) == ["image"]
    assert run.record["exact"]
