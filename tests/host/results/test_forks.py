import shutil

import pytest

from driver import Run
from harness import api
from harness.host.runs import rebasing
from harness.storage import policies
from harness.storage.folder import RunFolder
from tests.api.test_stored_runs import ARCHIVES
from tests.inprocess import Trainer
from tests.support import CARTPOLE, ENVS, flip, harness


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_fork_with_no_change_is_its_parent_trained_on_and_leaves_that_alone(trained, tmp_path):
    before = contents(trained)
    done = harness("fork", trained, "--step=400", "train.steps=800", f"run.root={tmp_path}", "run.name=fork")
    assert done.returncode == 0, done.stderr
    fork = Run(tmp_path / "fork")
    assert fork.result == Trainer(tmp_path / "whole", *CARTPOLE, "train.steps=800").train().result
    (parent,) = fork.record["provenance"]["parents"]
    assert parent["path"] == str(trained)
    assert parent["step"] == 400
    assert contents(trained) == before


@pytest.mark.slow
def test_a_new_rate_reaches_the_users_optimizer_and_the_fork_reproduces_from_its_pack(tmp_path, monkeypatch):
    own = [
        "agent=custom",
        "agent.target=own_agents:Reinforce",
        "env=cartpole",
        f"env.code={ENVS}",
        "runtime=local",
    ]
    parent = api.train([*own, "train.steps=80", f"run.root={tmp_path}"])
    fork = api.fork(parent.path, ["+agent.settings.lr=0.0", "train.steps=160"])
    assert fork.record.steps == 160
    assert fork.record.weights_sha256 == parent.record.weights_sha256
    assert "'updates': 4" in str(policies.checkpoint_state(RunFolder(fork.path))["tracked"])
    made = api.pack(fork.path, output=tmp_path)
    monkeypatch.chdir(tmp_path)
    again = api.reproduce(made.path, ["runtime=local"], yes=True)
    assert again.ending.state == "done"
    assert again.difference is None


def test_forks_with_other_seeds_part_ways(trained, tmp_path):
    ends = [api.fork(trained, [f"seed={seed}", "train.steps=700", f"run.root={tmp_path}"]) for seed in (0, 1)]
    assert ends[0].record.weights_sha256 != ends[1].record.weights_sha256
    assert all(Run(each.path).result[1].startswith(Run(trained).result[1]) for each in ends)


@pytest.mark.slow
def test_a_released_run_forks_to_what_it_resumes_to(tmp_path):
    shutil.unpack_archive(ARCHIVES[0], tmp_path, filter="data")
    fork = api.fork(tmp_path / "stored", ["train.steps=250", "runtime=local"])
    resumed = api.resume(tmp_path / "stored", ["train.steps=250", "runtime=local"])
    assert fork.record.steps == 250
    assert fork.record.weights_sha256 == resumed.record.weights_sha256


@pytest.mark.parametrize(
    ("override", "step", "message"),
    [
        ("train.steps=600", None, "must be raised"),
        (
            "agent.lr=0.1",
            250,
            "no checkpoint, with optimizers and replay, at step 250. It has: 200, 400, 600",
        ),
        ("replay.capacity=5000", None, "cannot change replay.capacity"),
        ("train.envs=2", None, "cannot change the number of envs"),
        ("agent.hidden=[32]", None, "keeps its networks"),
    ],
)
def test_a_fork_that_cannot_be_is_refused_and_leaves_no_folder(trained, tmp_path, override, step, message):
    with pytest.raises(api.Refused, match=message):
        api.fork(trained, ["train.steps=800", f"run.root={tmp_path}", override], step=step)
    assert list(tmp_path.iterdir()) == []


def test_a_fork_of_a_damaged_replay_is_refused(trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "copy")
    for path in (copy / "replay").glob("steps-*"):
        flip(path, 0)
    with pytest.raises(api.Refused, match=r"lacks .* transitions"):
        api.fork(copy, ["train.steps=800"])
    assert list(tmp_path.iterdir()) == [copy]


def test_a_setting_replaces_its_copy_in_the_state_and_what_was_learned_stays():
    def state(**tracked):
        return {"weights": {}, "tracked": tracked, "found": {"changed": {}}}

    change = rebasing.Rebasing(
        state(lr=1, decayed=1, count=0, gone=1), state(lr=2, decayed=3, count=0, new=5)
    )
    assert change.apply(state(lr=1, decayed=0.5, count=9, gone=2)) == state(lr=2, decayed=3, count=9, new=5)
    assert change.begun_anew == ["decayed"]
