"""Names that users have stored go on working after their modules have moved."""

import importlib
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from harness.storage import renames
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder

# The public dataclasses and named tuples of commit 3166009. A checkpoint names the class of a tracked one.
STORED_CLASSES = [
    "harness.envs.episodes:EndedEpisode",
    "harness.job.collector:Transition",
    "harness.job.hindsight:Hindsight",
    "harness.job.replay:Column",
    "harness.replay.store:Batch",
    "harness.rl.agent:Setup",
    "harness.rl.callbacks:Evaluation",
]


@pytest.mark.parametrize("former", [name for name in renames.RENAMES if ":" not in name])
def test_a_former_module_is_the_present_one(former):
    assert importlib.import_module(former) is importlib.import_module(renames.RENAMES[former])


def test_the_id_of_a_stored_run_makes_its_env():
    env = gymnasium.make("harness.envs.driving:CarlaStub-v0", size=16)
    assert type(env.unwrapped).__module__.startswith(renames.today("harness.envs.driving"))


def test_a_queued_slurm_job_runs_the_present_module():
    done = subprocess.run([sys.executable, "-m", "harness.batch"], capture_output=True, text=True)
    assert "No module named" not in done.stderr
    present = renames.today("harness.batch").replace(".", "/")
    assert f"{present}.py" in done.stderr  # It is given no arguments, so it fails there.


def test_a_module_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("harness.batches")


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        ("harness.envs.driving.car:Car", "harness.envs.simulators.driving.car:Car"),
        ("harness.envs.driving_school:Car", "harness.envs.driving_school:Car"),
        ("mine:Car", "mine:Car"),
    ],
)
def test_only_a_name_in_a_moved_module_changes(stored, today):
    assert renames.today(stored) == today


def test_one_class_can_move_by_itself(monkeypatch):
    monkeypatch.setitem(renames.RENAMES, "harness.a:Old", "harness.b:New")
    assert renames.today("harness.a:Old") == "harness.b:New"
    assert renames.today("harness.a:Other") == "harness.a:Other"


@pytest.mark.parametrize("stored", STORED_CLASSES)
def test_a_class_that_a_checkpoint_may_name_is_found(stored):
    module, _, name = renames.today(stored).partition(":")
    assert getattr(importlib.import_module(module), name).__module__ == module


def test_a_checkpoint_is_read_with_todays_names(tmp_path):
    RunFolder(tmp_path).make_subfolders()
    checkpoints = Checkpoints(RunFolder(tmp_path))
    car = {"$kind": "mapping", "type": "harness.envs.driving.car:Car", "keys": [], "items": []}
    users = {"type": "harness.envs.driving.car:Car"}
    checkpoints.write(1, {"step": 1, "weights": {"w": np.zeros(1)}, "tracked": {"cars": [car], "own": users}})
    tracked = checkpoints.read(1)["tracked"]
    assert tracked["cars"][0]["type"] == "harness.envs.simulators.driving.car:Car"
    assert tracked["own"] == users
