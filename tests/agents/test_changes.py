"""What a callback or a subclass does to the networks is obeyed or refused, compiled or not."""

import csv

import pytest
import torch

from harness.errors import Refused
from tests.inprocess import Trainer

OFF_POLICY = ["agent.learning_starts=4", "agent.update_every_steps=1"]
CASES = [
    ["agent=dqn", "env=cartpole", *OFF_POLICY],
    ["agent=ppo", "env=cartpole", "agent.rollout_steps=4", "agent.epochs=1"],
    ["agent=sac", "env=pendulum", *OFF_POLICY],
    ["agent=td3", "env=pendulum", *OFF_POLICY, "agent.policy_delay=1"],
]


@pytest.mark.parametrize("how", ["agent.compiled=true", "agent.compiled=false", "train.overlap=true"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_callback_can_freeze_and_set_weights_and_the_run_resumes_exactly(tmp_path, case, how):
    def train(name, steps, in_place):
        callback = f"callbacks=[{{_target_: own_agents.Meddling, in_place: {in_place}}}]"
        small = ["agent.hidden=[6]", "agent.batch_size=4", "train.log_every_steps=1", "eval.every_steps=0"]
        return Trainer(tmp_path / name, *case, *small, how, callback, f"train.steps={steps}").train()

    whole = train("whole", 50, in_place=True)
    sums = {int(row["step"]): float(row["layer"]) for row in csv.DictReader(whole.folder.metrics.open())}
    assert sums[10] != sums[20]
    assert sums[20] == sums[29]
    assert sums[29] == pytest.approx(2 * sums[30], rel=1e-4)
    assert sums[30] == sums[40]
    assert sums[40] != sums[50]
    train("broken", 26, in_place=False)
    assert train("broken", 50, in_place=False).result[0] == whole.result[0]


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_a_subclass_can_freeze_even_every_layer(tmp_path, compiled):
    own = ["agent=custom", "agent.target=own_agents:FrozenDqn", f"agent.settings.compiled={compiled}"]
    trainer = Trainer(tmp_path, *own, "env=cartpole", "agent.settings.learning_starts=4", "train.steps=20")
    before = [each.clone() for each in trainer.parts.agent.module.parameters()]
    agent = trainer.train().parts.agent
    assert agent.optimizers["q"].updates
    assert all(map(torch.equal, before, agent.module.parameters()))


def test_a_hook_that_the_kernels_would_miss_is_refused(tmp_path):
    overrides = [*CASES[0], "callbacks=[own_agents.Hooking]", "train.steps=20"]
    with pytest.raises(Refused, match=r"Set agent\.compiled=false"):
        Trainer(tmp_path / "compiled", *overrides).train()
    assert Trainer(tmp_path / "torch", *overrides, "agent.compiled=false").train().run.step == 20
