"""A real MLflow server on loopback, and W&B offline."""

import csv
import json
import os
import socket
import struct
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest

import archives
from driver import Run, until
from harness import api
from harness.config.compose import compose
from harness.host.trackers import following
from tests.api.test_stored_runs import ARCHIVES
from tests.support import QUICK, harness


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", f"--port={self.port}", "--workers=1"]
        quiet = following.VARIABLES | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        command += ["--backend-store-uri=sqlite:///mlflow.db"]
        self.process = subprocess.Popen(
            command, cwd=self.folder, env=os.environ | quiet, start_new_session=True
        )
        until(self._answers)

    def kill(self):
        if self.process:
            os.killpg(self.process.pid, 9)
            self.process.wait()

    def _answers(self):
        with suppress(OSError):
            return urllib.request.urlopen(f"{self.url}/health").read()

    def ask(self, what, body=None):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/api/2.0/mlflow/{what}", body and json.dumps(body).encode(), headers
        )
        return json.load(urllib.request.urlopen(request))

    def runs(self):
        found = self.ask("runs/search", {"experiment_ids": ["1"]}).get("runs", [])
        return sorted(found, key=lambda run: run["info"]["run_name"])

    def points(self, run, name):
        found = self.ask(f"metrics/get-history?run_id={run['info']['run_id']}&metric_key={name}")
        return sorted((each["step"], each["value"]) for each in found.get("metrics", []))


@pytest.fixture
def server(tmp_path):
    made = Server(tmp_path)
    yield made
    made.kill()


def points(run, name):
    with (run.path / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def offline_points(run, name):
    """Returns the points in W&B's log: blocks of 32 KiB, with pieces that each have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run.path.glob("wandb/offline-run-*/*.wandb")
    content = path.read_bytes()
    offset = 7
    pieces = b""
    found = []
    while offset + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, offset)
        pieces += content[offset + 7 : offset + 7 + size]
        offset += 7 + size
        left_in_block = -offset % 2**15
        if left_in_block < 7:
            offset += left_in_block
        if kind in (1, 4):
            history = Record.FromString(pieces).history
            pieces = b""
            values = (each.value_json for each in history.item if name in (each.key, *each.nested_key))
            found += [(history.step.num, float(each)) for each in values]
    return found


def test_through_kills_and_a_server_that_is_down_each_point_arrives_once(new_run, server, tmp_path):
    settings = [f"track.mlflow={server.url}", "track.wandb=offline", "checkpoint.every_steps=2000"]
    run = new_run(*QUICK, *settings, "runtime=local", "env=cartpole", "train.steps=100000000")
    run.overrides += ("train.log_every_steps=1000", "eval.every_steps=0")
    run.start().until(lambda: "nothing reaches MLflow" in run.output and run.record["checkpoint_step"])
    trainer = run.job("trainer")
    trainer.suspend()  # So that the server starts sooner.
    server.start()
    trainer.kill()
    assert run.until(lambda: any(server.points(each, "loss") for each in server.runs())), run.output
    senders = [
        each for each in psutil.Process(run.supervisor.pid).children() if "sender" in str(each.cmdline())
    ]
    for each in (*senders, run.supervisor):
        each.kill()
    run.wait()
    assert run.resume(f"train.steps={run.record['checkpoint_step'] + 5000}").wait() == 0, run.output
    (sent,) = server.runs()
    assert len(senders) == 2
    assert sent["info"]["status"] == "FINISHED"
    assert {"key": "agent.hidden", "value": "[16]"} in sent["data"]["params"]
    expected = points(run, "loss")
    assert expected
    assert server.points(sent, "loss") == expected
    assert offline_points(run, "loss") == expected

    archives.unpack(ARCHIVES[0], tmp_path)
    for _ in range(2):
        assert [each.problem for each in api.track(tmp_path / "stored", settings[:1])] == [None]
    _, past = server.runs()
    expected = points(Run(tmp_path / "stored"), "loss")
    assert expected
    assert server.points(past, "loss") == expected

    server.ask("experiments/delete", {"experiment_id": "1"})
    for _ in range(2):
        assert [each.problem for each in api.track(tmp_path / "stored", settings[:1])] == [None]
    (anew,) = server.ask("runs/search", {"experiment_ids": ["2"]})["runs"]
    assert server.points(anew, "loss") == expected


def test_sending_to_a_server_that_is_down_fails_with_the_cause(server, tmp_path):
    archives.unpack(ARCHIVES[0], tmp_path)
    done = harness("track", tmp_path / "stored", f"track.mlflow={server.url}")
    assert done.returncode == 1
    assert "Connection refused" in done.stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("track.mlflow=http://me:secret@127.0.0.1", "MLFLOW_TRACKING_PASSWORD"),
        ("track.mlflow=mlruns", "server's URL"),
        ("track.project=mine", "would do nothing"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(override, message):
    with pytest.raises(api.Refused, match=message):
        compose([override])
