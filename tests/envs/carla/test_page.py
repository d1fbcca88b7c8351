"""Runs the commands of docs/carla.md on examples/carla, with the fake in the server's place."""

import json
import shlex
import shutil

import pytest

from bootstrap import ROOT
from driver import Run
from tests.envs.carla.support import FAKE
from tests.test_docs import run_page

REAL_BUDGET = "budget.memory=12GiB budget.gpus=1"
SHORT = [
    "train.steps=120",
    "agent.learning_starts=80",
    "env.kwargs.config.others.most_steps=15",
]


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.timeout(600)
def test_an_rllib_config_and_its_class_train_in_3_gib_with_a_server_for_each_runner(tmp_path, engine):
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "examples/carla", folder)
    shutil.copytree(FAKE, folder, dirs_exist_ok=True)
    faked = [
        "runtime=docker",
        "budget.memory=3GiB",
        "train.runners=2",
        f"env.data='{FAKE}'",
        f"env.server.image={engine.image_id}",
        f"env.server.command=[/opt/venv/bin/python,'{FAKE}/server.py','0','{{port}}']",
        "env.server.gpus=0",
        "env.server.memory=64MiB",
    ]
    text = (ROOT / "docs/carla.md").read_text()
    assert REAL_BUDGET in text
    page = tmp_path / "page.md"
    page.write_text(text.replace(REAL_BUDGET, shlex.join([*faked, *SHORT])))
    run_page(page, folder)

    run = Run(folder / "runs/town")
    record = run.record
    assert record["steps"] == 120
    assert record["exact"] is True
    assert run.events("oom", "crash", "hang") == []
    assert record["peaks"].keys() == {"trainer", "sim", "server", "sim1", "server1"}
    assert record["peak_bytes"] < 3 * 2**30
    assert record["plan"]["footprint"]["spec"]["observation"]["observation"]["shape"] == [300, 300, 12]
    agent = record["config"]["agent"]
    assert len(agent["conv"]) == 7
    assert agent["head_hidden"] == [256, 512]
    assert agent["temperature"] == 0.5
    (evaluation,) = (run.path / "evals").glob("*.json")
    assert len(json.loads(evaluation.read_text())["returns"]) == 10
    assert run.containers() == []
