"""train.overlap: when the agent sees each step, and that neither timing nor a restart moves the result."""

import shutil

import numpy as np
import pytest

from harness.config.compose import compose
from harness.errors import Refused
from harness.kernels import threads
from harness.storage.checkpoints import Checkpoints
from harness.worker.protocol.link import Stopped
from tests.agents.batches import own
from tests.inprocess import Trainer
from tests.support import QUICK

OVERLAP = ["train.overlap=true", "train.log_every_steps=100"]
OVERLAP += ["eval.every_steps=150", "eval.episodes=1", "eval.max_steps=10"]
SOON = ["agent.hidden=[16]", "agent.batch_size=16", "agent.learning_starts=100"]
PPO = ["agent=ppo", "agent.rollout_steps=96", "agent.epochs=2", "agent.batch_size=20"]
CASES = {
    "dqn": [*QUICK, "env=cartpole", "replay.capacity=150"],
    "dqn on pictures": [*QUICK, "env=carla_stub", "env.kwargs.size=24", "agent.batch_size=4", "train.envs=8"],
    "ppo": [*PPO, "env=cartpole", "train.envs=3"],
    "ppo in one step": [*PPO, "env=pendulum", "agent.rollout_steps=4", "train.envs=4"],
    "ppo on a vector env": [*PPO, "env=cartpole", "env.vector=true", "train.envs=4"],
    "sac": ["agent=sac", "env=pendulum", *SOON, "agent.prioritized=true", "train.threads=2"],
    "td3": ["agent=td3", "env=pendulum", *SOON, "train.envs=3"],
    "through rllib": [*PPO, "env=cartpole", "agent.activation=elu", "env.sidecar=true"],
    "an own agent": ["agent=custom", "agent.target=own_agents:Reinforce", "env=cartpole", "env.sidecar=true"],
}


@pytest.mark.parametrize("case", CASES)
def test_neither_restarts_nor_the_time_that_an_update_takes_move_the_result(tmp_path, monkeypatch, case):
    common = [*CASES[case], *OVERLAP]
    unbroken = Trainer(tmp_path / "unbroken", *common, "train.steps=360").train()
    for steps, pool in [(37, "threads"), (131, "at once"), (255, "at the last moment"), (360, "threads")]:
        with monkeypatch.context() as patched:
            if pool == "at once":
                patched.setattr(threads.Pool, "begin", lambda _, program: program.run())
            elif pool == "at the last moment":
                patched.setattr(threads, "pool", lambda _: threads.Pool(0))
            broken = Trainer(
                tmp_path / "broken", *common, f"train.steps={steps}", "checkpoint.every_steps=53"
            )
            broken.train()
        if steps == 255:  # As if killed.
            shutil.rmtree(Checkpoints(broken.folder).path(broken.run.step))
    assert broken.result == unbroken.result
    assert not broken.sent("inexact", "corrupt")
    assert unbroken.result[0] != Trainer(tmp_path / "young", *common, "train.steps=120").train().result[0]


@pytest.mark.parametrize("case", ["dqn", "ppo"])
def test_a_stop_between_learning_and_the_envs_answer_repeats_no_update(tmp_path, case):
    common = [*CASES[case], *OVERLAP, "train.steps=300"]
    stopped = Trainer(tmp_path / "stopped", *common)
    step = stopped.pool.step

    def stop_at_192(actions):
        if stopped.run.step == 192:
            raise Stopped
        return step(actions)

    stopped.pool.step = stop_at_192
    with pytest.raises(Stopped):
        stopped.train()
    resumed = Trainer(tmp_path / "stopped", *common).train()
    assert resumed.sent("restored")[0]["step"] == 192
    assert resumed.result == Trainer(tmp_path / "unbroken", *common).train().result


def test_the_envs_have_their_actions_before_the_agent_learns_from_the_step_before(tmp_path):
    trainer = Trainer(tmp_path, *CASES["dqn"], *OVERLAP, "train.envs=2", "train.steps=6")
    calls = []
    send = trainer.parts.collector.send
    trainer.parts.collector.send = lambda actions: calls.append("send") or send(actions)
    trainer.parts.agent.learn = lambda replay, steps: calls.append((list(steps), len(replay)))
    trainer.train()
    assert calls == ["send", "send", ([1, 2], 2), "send", ([3, 4], 4)]


def test_ppo_plays_each_rollout_with_the_weights_from_before_the_last_ones_updates(tmp_path):
    common = [*PPO, "env=cartpole", "agent.normalize_observations=false", "agent.lr=0.01"]
    trainer = Trainer(tmp_path / "lagging", *common, *OVERLAP, "train.steps=240").train()
    stored = trainer.parts.replay.read(np.arange(100, 240))
    assert trainer.parts.agent.optimizers["all"].updates == 10 + 5
    # Step 193 is chosen before it is learned from.
    for steps, rows in [(1, slice(0, 93)), (96, slice(93, None))]:
        agent = Trainer(tmp_path / str(steps), *common, f"train.steps={steps}").train().parts.agent
        logits = agent.updater.outputs(agent.features(stored.observations), exploring=False)
        assert np.array_equal(logits[rows], stored.columns["logits"][rows])


@pytest.mark.parametrize(
    "overrides",
    [
        ["agent=dqn", *own("Sign"), "train.steps=8000", "agent.hidden=[32,32]", "train.envs=4"],
        ["agent=ppo", *own("FreeSteer"), "train.steps=7168", "train.envs=4", "agent.gamma=0.5"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_it_learns_a_trivial_task(tmp_path, overrides):
    trainer = Trainer(tmp_path, *overrides, "train.overlap=true").train()
    assert trainer.parts.evaluator.run(0).mean_return > 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent=rllib", "env=cartpole"], "takes no train.overlap"),
        (["agent=script", "agent.path=a.py"], "takes no train.overlap"),
        (["env=cartpole", "agent.activation=elu"], "Set env.sidecar=true or train.runners=1"),
    ],
)
def test_where_nothing_could_overlap_it_is_refused(overrides, message):
    with pytest.raises(Refused, match=message):
        compose([*overrides, "train.overlap=true"])
