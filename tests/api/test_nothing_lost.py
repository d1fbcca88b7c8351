"""Changed data is noticed, `--from-start` keeps what was there, and a killed fork can be made again."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from harness import api
from harness.host.runs import false_starts
from harness.host.supervise.progress import Silent
from harness.storage.folder import RunFolder
from tests.support import ENVS, QUICK

# Forks a run, and is killed when the checkpoint and the replay have been copied.
KILLED_FORK = """
import os, signal, sys
from harness import api
from harness.host.runs import forking
forking.Fork._check = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
api.fork(sys.argv[1], sys.argv[2:])
"""


def on_a_planet(home, *overrides):
    (home / "planet").mkdir()
    (home / "planet/gravity").write_text("9.8")
    env = ["env=gym", f"env.code={ENVS}", "env.id=leaky:Planet", f"env.data={home}/planet"]
    env += [f"env.kwargs.file={home}/planet/gravity", f"env.variables.MARKS={home}"]
    usual = ["runtime=local", "checkpoint.every_steps=100", "train.steps=300", f"run.root={home}/runs"]
    return api.train([*QUICK, *env, *usual, *overrides])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("original")
    run = on_a_planet(home, "eval.every_steps=100", "eval.episodes=1")
    assert run.record.exact
    return home, run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[1].path, tmp_path / "run")


@pytest.fixture
def other_gravity(original):
    gravity = original[0] / "planet/gravity"
    gravity.write_text("9.9")
    yield
    gravity.write_text("9.8")


def test_the_checksum_of_the_data_is_in_the_provenance(original):
    (checksum,) = original[1].record.provenance.data
    assert checksum.files == 1
    assert checksum.bytes == 3


@pytest.mark.parametrize("command", [api.resume, api.fork])
def test_going_on_with_changed_data_is_not_exact(run, other_gravity, command):
    reasons = command(run, ["train.steps=320"]).record.inexact_reasons
    assert "planet have changed" in reasons[0]


def test_a_restart_with_changed_data_is_not_exact(tmp_path):
    run = on_a_planet(tmp_path, "env.kwargs.doubles=true", "eval.every_steps=0")
    assert run.record.restarts == 1
    assert "planet have changed" in run.record.inexact_reasons[0]


def test_reproduce_names_changed_data(run, original, other_gravity):
    again = api.reproduce(run, [f"run.root={run.parent}"])
    assert f"env.data {original[0]}/planet" in again.changes


def test_from_start_keeps_all_that_was_trained_and_evaluated(run):
    api.evaluate(run, episodes=1)
    names = ["episodes.csv", "metrics.csv", "best.safetensors", "run.json"]
    names += [
        str(path.relative_to(run)) for pattern in ("evals/*", "tensorboard/*") for path in run.glob(pattern)
    ]
    before = {name: (run / name).read_bytes() for name in names}
    again = api.resume(run, ["train.steps=50"], from_start=True)
    assert {name: (run / "spare/old1" / name).read_bytes() for name in names} == before
    assert (run / "spare/old1/300/state.safetensors").exists()
    assert again.record.steps == 50
    assert not (run / "evals").exists()
    assert api.verify(run).ok


def test_a_fork_that_was_killed_before_its_record_is_made_again_by_the_same_command(run):
    overrides = ["train.steps=320", "run.name=child"]
    child = run.parent / "child"
    killed = subprocess.run([sys.executable, "-c", KILLED_FORK, run, *overrides], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert (child / "ckpt/300").exists()
    with pytest.raises(api.Refused, match=r"Make it again with: python -m harness fork .* run\.name=child"):
        api.resume(child)
    assert api.fork(run, overrides).record.steps == 320


def test_a_folder_that_is_being_made_or_has_a_record_is_no_false_start(run, tmp_path):
    folder = RunFolder(tmp_path / "new")
    folder.spare.mkdir(parents=True)
    for each in (folder, RunFolder(run)):
        with pytest.raises(KeyboardInterrupt), false_starts.marked(each, ["train"]):
            false_starts.remove(each)
            assert each.path.exists()
            raise KeyboardInterrupt
        false_starts.remove(each)
    assert not folder.path.exists()
    assert api.verify(run).ok


def test_a_score_on_changed_data_is_said_to_be_so_and_kept_apart(run, other_gravity):
    watcher = Silent()
    said = []
    watcher.say = said.append
    api.evaluate(run, episodes=1, watcher=watcher)
    assert "planet have changed" in " ".join(said)
    assert any("data" in json.loads(path.read_text())["changes"] for path in (run / "evals").iterdir())
