"""A checkpoint of any format is read with every key that today's has."""

import numpy as np
import pytest

import archives
from bootstrap import ROOT
from harness.storage import migrations, policies
from harness.storage.folder import RunFolder
from tests.inprocess import Trainer

STORED = [
    ("format-1", "stored", "dqn"),
    ("format-2", "stored", "dqn"),
    ("release-1", "runs/rollout", "ppo"),
    ("release-2", "runs/pictures", "dqn"),
    ("release-2", "runs/rollout", "ppo"),
]


def bare_state(**parts):
    return {"step": 1, "weights": {}, "tracked": {}, "tables": {}, "results": {}} | parts


@pytest.mark.parametrize(("archive", "run", "agent"), STORED)
def test_a_stored_checkpoint_has_all_keys_of_a_new_one(tmp_path, archive, run, agent):
    archives.unpack(ROOT / f"tests/data/{archive}.tar.xz", tmp_path)
    old = policies.checkpoint_state(RunFolder(tmp_path / run))
    trainer = Trainer(tmp_path / "new", f"agent={agent}", "env=cartpole", "train.steps=5").train()
    new = policies.checkpoint_state(trainer.folder)
    assert old.keys() == new.keys()
    assert old["results"].keys() == new["results"].keys()
    assert old["envs"].keys() == new["envs"].keys()
    assert old["envs"]["episodes"][0].keys() == new["envs"]["episodes"][0].keys()
    assert old["tracked"]["agent"]["state"].keys() == new["tracked"]["agent"]["state"].keys()


def test_what_format_2_has_already_is_kept():
    state = bare_state(unbounded=["mask"], total_steps=9, envs={"tapes": [], "reached": {"level": 3}})
    migrated = migrations.checkpoint(state, 2)
    assert migrated["unbounded"] == ["mask"]
    assert migrated["total_steps"] == 9
    assert migrated["envs"]["reached"] == {"level": 3}


def test_a_users_own_state_gets_no_keys():
    own = {"weights": np.zeros(1), "count": 3}
    state = bare_state(tracked={"agent": {"$kind": "object", "state": own}})
    assert migrations.checkpoint(state, 2)["tracked"]["agent"]["state"].keys() == {"weights", "count"}


def test_the_attributes_that_an_agent_kept_itself_become_found_ones():
    attributes = {"module.a": [1], "module.b": {"$kind": "same", "as": "agent.own_attributes.module.a"}}
    own = {"targets": {}, "own_attributes": attributes}
    state = bare_state(tracked={"agent": {"$kind": "object", "state": own}})
    changed = migrations.checkpoint(state, 2)["found"]["changed"]
    assert changed["agent.module.a"] == {"owner": "agent.module", "name": "a", "shared": False, "value": [1]}
    assert changed["agent.module.b"]["value"]["as"] == "agent.module.a"
