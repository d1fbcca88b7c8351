import numpy as np
import onnxruntime
import pytest
import torch

from examples.puzzles import Doors
from harness.agents import exports
from harness.agents.rollouts import sequences
from harness.envs.spec import Interface
from harness.rl.policy import Actor, portable
from harness.storage import policies
from tests.inprocess import Trainer

DOORS = ["agent=ppo", "env=gym", "env.id=examples.puzzles:Doors", "env.kwargs.rooms=4", "train.envs=16"]
DOORS += ["agent.hidden=[16]", "agent.lr=0.01", "agent.rollout_steps=256", "agent.batch_size=128"]
DOORS += ["agent.epochs=3", "train.steps=6144", "eval.every_steps=0"]


def score(trainer):
    return np.mean([trainer.parts.evaluator.play(seed, 9)[0] for seed in range(60)])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_task_of_masks_and_memory_is_learned_and_its_export_plays_the_same(tmp_path, kind):
    trainer = Trainer(tmp_path, *DOORS, "env.action_mask=true", f"agent.recurrent={kind}").train()
    assert score(trainer) == 1
    parts = (
        trainer.config,
        trainer.spec,
        Interface(**trainer.pool.description["interface"]),
        policies.latest(trainer.folder),
    )
    exports.write_onnx(portable(*parts), tmp_path / "policy.onnx", {})
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    actor = Actor(*parts)
    env = Doors(4)
    for seed in range(20):
        seen, _ = env.reset(seed=seed)
        state = np.zeros((1, session.get_inputs()[-1].shape[1]), "f4")
        is_over = False
        actor.reset()
        while not is_over:
            inputs = {"observation": seen[None], "action_mask": env.action_masks()[None], "state": state}
            (action,), state = session.run(["action", "next_state"], inputs)
            assert action == actor.act(seen, env.action_masks())
            seen, reward, is_over, *_ = env.step(action)
        assert reward == 1


@pytest.mark.parametrize("only", ["env.action_mask=true", "agent.recurrent=lstm env.action_mask=false"])
def test_that_task_fails_without_either(tmp_path, only):
    assert score(Trainer(tmp_path, *DOORS, *only.split()).train()) < 0.4


@pytest.mark.parametrize(
    "more", [["agent.recurrent=lstm"], ["agent.recurrent=gru", "env.kwargs.picture=true"]]
)
def test_sequences_in_any_batch_give_the_probabilities_and_values_that_were_played(tmp_path, more):
    settings = ["agent.rollout_steps=90", "agent.batch_size=17", "agent.sequence_steps=3", "agent.lr=1e-30"]
    settings += [
        "agent.normalize_observations=false",
        "agent.value_clip=1",
        "train.envs=3",
        "train.steps=180",
    ]
    trainer = Trainer(
        tmp_path, "agent=ppo", "env=gym", "env.id=games:Strict", "env.action_mask=true", *settings, *more
    )
    agent = trainer.parts.agent
    fit = trainer.parts.agent.fit
    lengths = set()

    def checked_fit(batch, step):
        lengths.update(batch["sequences"].unique_consecutive(return_counts=True)[1].tolist())
        torch.testing.assert_close(agent.module.compute_values(batch), batch["values"])
        metrics = fit(batch, step)
        assert metrics["kl"] < 1e-10
        return metrics

    agent.fit = checked_fit
    stored = trainer.train().parts.replay.latest(90)
    assert lengths == {1, 2, 3}
    assert np.array_equal(~stored.columns["state_in"].any(axis=1), stored.begins_episode)


def test_a_sequence_ends_with_its_episode_or_its_limit():
    begins = np.array([[0, 0, 0, 0, 0], [0, 1, 0, 0, 1]], bool).T.ravel()
    assert sequences(begins, 2, 2).reshape(5, 2).T.tolist() == [[1, 1, 2, 2, 3], [4, 5, 5, 6, 7]]


def test_an_own_agent_gets_masks_and_a_state_that_begins_with_each_episode(tmp_path):
    own = [
        "agent=custom",
        "agent.target=own_agents:Counter",
        "env=gym",
        "env.id=games:Strict",
        "env.action_mask=true",
    ]
    Trainer(tmp_path, *own, "train.envs=2", "train.steps=30").train()
    trainer = Trainer(tmp_path, *own, "train.envs=2", "train.steps=60", "eval.every_steps=60").train()
    stored = trainer.parts.replay.latest(60)
    assert stored.columns["age"].tolist() == [
        (stored.episodes[:at] == stored.episodes[at]).sum() for at in range(60)
    ]
    assert trainer.sent("evaluation")[0]["episodes"] == 5
