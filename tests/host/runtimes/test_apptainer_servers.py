"""What can be known of a server under Apptainer without Apptainer."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.config.compose import compose
from harness.errors import Refused
from harness.host.runtimes import apptainer, choose
from harness.host.runtimes.base import ServerProgram, WorkerSpec
from harness.storage.folder import RunFolder
from tests.conftest import unavailable


def test_an_image_that_is_no_file_is_refused_with_the_way_to_one():
    with pytest.raises(Refused, match="apptainer pull"):
        choose.choose(compose(["env=carla", "runtime=apptainer"]), print)


@pytest.mark.parametrize(("image", "used"), [(None, "/ours.sif"), ("/sim.sif", "/sim.sif")])
def test_a_server_starts_in_its_image_under_its_cap_on_the_machines_network(
    image, used, tmp_path, monkeypatch
):
    runtime = object.__new__(apptainer.ApptainerRuntime)
    vars(runtime).update(
        path=Path("/ours.sif"), _program="apptainer", closes_network=True, enforcer="Apptainer"
    )
    monkeypatch.setattr(apptainer, "temp_folder", lambda: str(tmp_path))
    monkeypatch.setattr(
        apptainer, "LocalProcess", type("Words", (), {"__new__": lambda _, words, *__: words})
    )
    program = ServerProgram(image, ("sim", "7"), 7, {"HARNESS_SERVER": "127.0.0.1:7"})
    spec = WorkerSpec("server", RunFolder(tmp_path), "none", 2**28, None, 1, network=True, server=program)
    words = runtime.start(spec)
    assert words[words.index("env") - 1] == used
    assert f"--memory={2**28}" in words
    assert "--net" not in words
    assert (words[-2:] == ["sim", "7"]) == bool(image)


def test_the_shell_keeper_holds_a_cap_where_it_has_its_own_processes_and_no_cgroup():
    if not shutil.which("unshare") or os.geteuid():
        unavailable("Processes of the test's own need Linux and root.")
    grows = "import time; held = b'.' * 2**26; print('no line end', end='', flush=True); time.sleep(60)"
    keeper = ServerProgram("any", (sys.executable, "-c", grows), 0, {}).under_keeper()
    with subprocess.Popen(
        ["unshare", "--pid", "--fork", "--mount-proc", *keeper],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {apptainer.WATCHED_CAP_VARIABLE: str(2**25)},
    ) as process:
        process.stdin.write(b"launch\n")
        process.stdin.flush()
        last = json.loads(process.stdout.readlines()[-1])
    assert last["kind"] == "exit"
    assert last["oom"] == 1
    assert last["peak_bytes"] > 2**25
