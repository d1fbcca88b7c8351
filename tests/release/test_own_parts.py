"""What the release stored for agents whose checkpoints or policies have since changed."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from harness.errors import Refused
from harness.storage import policies
from harness.storage.checkpoints import weights_sha256
from harness.storage.folder import RunFolder
from harness.worker import provenance
from tests.inprocess import Trainer
from tests.support import ENVS

SOON = ["agent.hidden=[8]", "agent.learning_starts=20", "agent.batch_size=4", "train.steps=60"]
SOON += ["checkpoint.every_steps=40"]
LAMP = ["env=gym", "env.id=tasks:Lamp", "agent.conv=[[4,4,4]]", "agent.conv_hidden=8"]
CASES = {
    "named": [*SOON, "env=cartpole", "agent.module=own_parts:Aiming"],
    "sac": ["agent=sac", *SOON, "env=pendulum", "agent.grad_clip=1e9", "agent.activation=elu"],
    "unbounded": [*SOON, *LAMP, "env.kwargs.brightest=255"],
    "bounded": [*SOON, *LAMP, "env.kwargs.high=1"],
}
AS_STORED = "agent.compiled=null"
STORE = """
import json, pathlib, sys
from tests.inprocess import Trainer
for name, overrides in json.loads(sys.argv[1]).items():
    Trainer(pathlib.Path(f"{name}-60").resolve(), *overrides).train()
"""


def everything(path):
    state = policies.checkpoint_state(RunFolder(path))["tracked"]["agent"]["state"]
    return weights_sha256(state["weights"] | state["targets"])


def test_they_go_on_to_the_weights_that_the_release_reaches(release_1, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(release_1 / "source"), str(ENVS)])}
    command = [sys.executable, "-c", STORE, json.dumps(CASES)]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    agents = {}
    arithmetic = {}
    for name, overrides in CASES.items():
        shutil.copytree(tmp_path / f"{name}-60", tmp_path / name, ignore=shutil.ignore_patterns("60"))
        resumed = Trainer(tmp_path / name, *overrides, AS_STORED).train()
        assert resumed.sent("restored")[0]["step"] == 40
        assert everything(resumed.folder.path) == everything(tmp_path / f"{name}-60"), name
        agents[name] = resumed.parts.agent
        arithmetic[name] = resumed.sent("setting")[0]["setting"]["harness_arithmetic"]
    # Only a run whose weights a change can move is told that it is no longer exact.
    assert [name for name in CASES if arithmetic[name] != provenance.ARITHMETIC] == ["sac"]
    fresh = Trainer(tmp_path / "fresh", *CASES["bounded"], AS_STORED).train()
    assert everything(fresh.folder.path) == everything(tmp_path / "bounded-60")

    agents["unbounded"].start_from(policies.latest(RunFolder(tmp_path / "unbounded-60")).weights)
    assert agents["unbounded"].features.scales["observation"].factor == 1
    with pytest.raises(Refused, match="stored without target_position"):
        agents["named"].start_from(policies.latest(RunFolder(tmp_path / "named-60")).weights)
