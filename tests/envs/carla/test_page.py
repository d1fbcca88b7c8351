"""Runs the commands of docs/carla.md on examples/carla, with the fake in the server's place."""

import csv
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
    "eval.episodes=2",
    "eval.best_episodes=2",
]


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.timeout(400)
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
    print(json.dumps(run.record, indent=1), run.events("oom", "crash", "hang"))
    with (run.path / "episodes.csv").open() as file:
        episodes = list(csv.DictReader(file))
    assert episodes
    assert run.containers() == []
