"""What shares a process must not share its random streams or its modules."""

import sys
import zipfile

import numpy as np

from harness.envs.spec import Interface
from harness.rl.policy import Actor, own_code
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy
from tests.inprocess import Trainer
from tests.support import QUICK

ALWAYS = """
import torch
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule

class Always(DefaultDQNTorchRLModule):
    def compute_q_values(self, batch):
        return {"qf_preds": torch.eye(2)[[%d]]}
"""


def test_a_loss_that_draws_on_numpy_does_not_move_the_envs_stream(tmp_path):
    overrides = [*QUICK, "env=gym", "env.id=shapes:GlobalRandom", "train.steps=150", "agent.compiled=false"]
    runs = [
        Trainer(tmp_path / name, *overrides, f"agent.learner={learner}").train()
        for name, learner in (("a", "own_parts:Drawing"), ("b", "own_parts:DQNTorchLearner"))
    ]
    assert runs[0].result[:2] == runs[1].result[:2]


def test_evaluation_does_not_move_the_torch_stream_of_a_training_env(tmp_path):
    overrides = [*QUICK, "env=gym", "env.id=tasks:Shaky", "train.steps=150", "eval.episodes=1"]
    on = Trainer(tmp_path / "on", *overrides, "eval.every_steps=35").train()
    off = Trainer(tmp_path / "off", *overrides, "eval.every_steps=0").train()
    assert len(on.sent("evaluation")) == 4
    assert on.result[:2] == off.result[:2]


def test_policies_whose_code_has_one_module_name_each_get_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    trainer = Trainer(tmp_path, *QUICK, "env=cartpole")
    actors = []
    config = trainer.config.but(agent={"module": "same_name:Always"}, env={"code": "."})
    parts = trainer.spec, Interface(**trainer.pool.description["interface"])
    for action in (0, 1):
        folder = RunFolder(tmp_path / str(action))
        folder.path.mkdir()
        with zipfile.ZipFile(folder.code, "w") as archive:
            archive.writestr("same_name.py", ALWAYS % action)
        with own_code(config, folder):
            actors.append(Actor(config, *parts, Policy(trainer.parts.agent.weights(), 0)))
    assert [actor.act(np.zeros(4)) for actor in actors] == [0, 1]
