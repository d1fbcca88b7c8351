"""The envs here raise on a forbidden action, so a run that ends has never played one."""

import re

import numpy as np
import pytest
import torch

from harness.envs.spec import MASK
from harness.errors import HarnessError
from tests.inprocess import Start, Trainer
from tests.support import keyed

SOON = {
    "dqn": ["agent=dqn", "agent.learning_starts=60", "agent.epsilon=0.3", "agent.hidden=[8]"],
    "ppo": ["agent=ppo", "agent.rollout_steps=60", "agent.epochs=2", "agent.entropy_coeff=0.1"],
}
COMMON = ["env=gym", "env.action_mask=true", "train.steps=180", "train.envs=3", "agent.batch_size=16"]
COMMON += ["eval.every_steps=90", "eval.episodes=2"]


def strict(agent, name="Strict", **kwargs):
    return [*SOON[agent], *COMMON, f"env.id=games:{name}", *keyed("env.kwargs", kwargs)]


@pytest.mark.parametrize("agent", SOON)
@pytest.mark.parametrize("does", ["one", "several"])
def test_the_three_sources_give_one_result_and_no_forbidden_action(tmp_path, agent, does):
    sources = [{"source": each} for each in ("info", "method", "observation")] + [{"grouped": True}]
    runs = [
        Trainer(tmp_path / str(at), *strict(agent, does=does, **each)).train()
        for at, each in enumerate(sources)
    ]
    assert len({run.result for run in runs}) == 1
    assert [each["episodes"] for each in runs[0].sent("evaluation")] == [2, 2]
    assert runs[2].parts.agent.features.moments.save()["mean"].shape == (2,)


@pytest.mark.parametrize(
    "case",
    [
        strict("dqn", does="several"),
        [*strict("dqn"), "agent.double=false", "agent.dueling=false", "env.frame_stack=2"],
        strict("ppo", does="mixed"),
        [*strict("ppo", picture=True), "agent.conv_hidden=8"],
    ],
    ids=["dqn", "plain dqn", "ppo", "ppo on pictures"],
)
def test_masked_updates_through_rllib_are_the_compiled_ones(tmp_path, case):
    compiled = Trainer(tmp_path / "compiled", *case, "agent.compiled=true").train()
    in_torch = Trainer(tmp_path / "torch", *case, "agent.compiled=false").train()
    assert compiled.result[1] == in_torch.result[1]
    states = (run.parts.agent.module.state_dict() for run in (compiled, in_torch))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


@pytest.mark.parametrize("more", [[], ["agent.double=false"]])
def test_a_target_takes_only_the_actions_that_the_next_state_allows(tmp_path, more):
    settings = ["agent.n_step=1", "agent.lr=0.01", "agent.epsilon=1", "agent.target_every_steps=50", *more]
    agent = Trainer(tmp_path, *strict("dqn", "Lure"), *settings, "train.steps=1500").train().parts.agent
    inputs = agent.features({"observation": np.float32([[[0]], [[1]]])})
    values = agent.module.compute_q_values({"obs": inputs})["qf_preds"].detach()
    assert values[0, 0].item() == pytest.approx(0, abs=0.1)
    assert values[1, 1].item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("source", ["info", "method", "observation"])
def test_a_vector_env_has_masks_too(tmp_path, mode, source):
    overrides = [*strict("dqn", "strict_vector", mode=mode, source=source, does="several"), "env.vector=true"]
    whole = Trainer(tmp_path / "whole", *overrides).train()
    Trainer(tmp_path / "halves", *overrides, "train.steps=99").train()
    assert Trainer(tmp_path / "halves", *overrides).train().result == whole.result
    batch = whole.parts.replay.latest(180)
    assert whole.spec.actions.are_allowed(batch.actions, batch.observations[MASK][:, -1]).all()
    assert batch.next_observations[MASK][batch.terminated].all()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (strict("dqn", source="none"), "gives no mask. It needs a method action_masks()"),
        (strict("dqn", flaw="short"), "it must have 5 flags"),
        (strict("dqn", flaw="logits"), "each true or 1 for an allowed choice"),
        (strict("dqn", flaw="empty"), "leaves nothing to choose"),
        (["agent=sac", "env=pendulum", "env.action_mask=true"], "is for choices"),
        (
            [*COMMON[:2], "env.id=games:Strict", "agent=custom", "agent.target=own_agents:Reinforce"],
            "argument `mask`",
        ),
        (["agent=rllib", "env=cartpole", "env.action_mask=true"], "use agent=ppo or agent=dqn"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mask_that_cannot_hold_is_refused(tmp_path, overrides, words):
    with pytest.raises(HarnessError, match=re.escape(words)):
        Trainer(tmp_path, *overrides).train()


def test_a_script_gets_masks_and_is_held_to_them(tmp_path):
    script = ["agent=script", "agent.path=x.py", "env=gym", "env.id=games:Strict", "env.action_mask=true"]
    run = Start(tmp_path, *script, "train.envs=2", "env.kwargs.source=observation").run
    envs = run.envs()
    replay = run.replay()
    seen, info = envs.reset()
    next(run.steps())
    assert np.array_equal(seen[MASK], info[MASK])
    envs.step(info[MASK].argmax(1) + 2)
    assert np.array_equal(replay.latest(2).columns[MASK], info[MASK])
    with pytest.raises(HarnessError, match="which forbids it"):
        envs.step(envs.action_masks().argmin(1) + 2)
