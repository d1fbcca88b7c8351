"""Two real Ray nodes, in a network of the test's own."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from bootstrap import ROOT
from driver import Sweep, until
from harness.host.sweep.job import RayJob
from harness.storage import locks
from harness.storage.folder import SweepFolder
from harness.util import assets, closed_ray
from tests.inprocess import Trainer
from tests.support import QUICK

ADDRESS = "127.0.0.2:6399"


def kill_tree(process):
    for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
        with suppress(psutil.Error):
            each.kill()


@pytest.fixture
def cluster(closed_network):
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = closed_ray.QUIET | {
            "HOME": home,
            "PYTHONPATH": str(ROOT),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "0" * 64,
            "RAY_worker_niceness": "0",
        }
        start = [*closed_network, Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
        start += ["--memory=2000000000", "--object-store-memory=80000000", f"--plasma-directory={home}"]
        head = [
            "--head",
            f"--port={ADDRESS.partition(':')[2]}",
            "--include-dashboard=false",
            f"--temp-dir={home}",
        ]
        nodes = []
        try:
            for own in (head, [f"--address={ADDRESS}"]):
                log = Path(home, f"node{len(nodes)}")
                with log.open("w") as file:
                    environment = os.environ | settings | {"PYTHONUNBUFFERED": "1"}
                    nodes.append(
                        subprocess.Popen(
                            [*start, *own, f"--node-ip-address=127.0.0.{2 + len(nodes)}"],
                            env=environment,
                            stdout=file,
                            stderr=file,
                        )
                    )
                until(
                    lambda log=log: "Ray runtime started" in log.read_text() or nodes[-1].poll() is not None
                )
                assert nodes[-1].poll() is None, log.read_text()
            yield nodes, {"environment": settings, "prefix": closed_network}
        finally:
            for node in nodes:
                if node.poll() is None:
                    kill_tree(node)
                node.wait()


@pytest.mark.docker
@pytest.mark.slow
def test_the_runs_of_a_killed_node_finish_on_the_other_with_the_right_weights(cluster, new_run, tmp_path):
    nodes, inside = cluster
    overrides = [*QUICK, "env=cartpole", "train.steps=7000", "checkpoint.every_steps=200"]
    on_cluster = ["runtime=docker", "budget.memory=768MiB", f"sweep.address={ADDRESS}"]
    sweep = new_run("-m", *overrides, *on_cluster, "seed=0,1", kind=Sweep, **inside).start()
    jobs = [sweep.job_run(number) for number in range(2)]

    def job_on_second_node():
        workers = psutil.Process(nodes[1].pid).children(recursive=True)
        with suppress(psutil.Error):
            held = {file.path for worker in workers for file in worker.open_files()}
            return [
                job for job in jobs if str(job.path / "spare/owner.lock") in held and job.events("checkpoint")
            ]

    moved = sweep.until(job_on_second_node)
    assert moved, sweep.output
    kill_tree(nodes[1])
    assert sweep.wait() == 0, sweep.output
    assert sweep.containers() == [], sweep.output
    assert moved[0].record["restarts"] == 1, sweep.output
    for seed, job in enumerate(jobs):
        assert job.result == Trainer(tmp_path / f"alone{seed}", *overrides, f"seed={seed}").train().result


@pytest.fixture
def bare_sweep(tmp_path):
    folder = SweepFolder(tmp_path)
    folder.record.write_text("{}")
    folder.job(0).spare.mkdir(parents=True)
    return folder, {"sweep": str(tmp_path), "source": assets.source_digest()}


def test_a_job_whose_old_writer_lives_asks_it_to_stop_and_waits(bare_sweep):
    folder, order = bare_sweep
    with locks.write(folder), locks.write(folder.job(0)):
        job = RayJob(order, 0)
        until(folder.job(0).stop_request.exists, timeout_s=30)
        time.sleep(0.5)
        assert not job.ends_within(0)
        assert not locks.is_owned(folder.job(0))
        job.halt()
    assert job.outcome["state"] == "stopped"


def test_a_node_that_does_not_see_the_sweeps_lock_runs_nothing(bare_sweep):
    _, order = bare_sweep
    job = RayJob(order, 0)
    job.ends_within(30)
    assert "could get two writers" in job.outcome["cause"]
