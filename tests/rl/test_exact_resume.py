"""A run that is taken up again from its files, by fresh objects, ends as an unbroken one."""

import csv
import shutil

import numpy as np
import pytest

from harness.errors import Refused
from harness.storage import policies
from harness.storage.checkpoints import Checkpoints
from harness.worker.protocol.link import Stopped
from tests.inprocess import Trainer
from tests.support import CARTPOLE, QUICK, flip

NORMALIZED = [
    "agent.normalize_observations=true",
    "agent.normalize_rewards=true",
    "agent.lr=[[0,0.01],[600,0.001]]",
]
CONTINUOUS = [
    "env=pendulum",
    "agent.hidden=[16]",
    "agent.batch_size=16",
    "agent.learning_starts=300",
    *NORMALIZED,
]
PPO = ["agent=ppo", "agent.rollout_steps=96", "agent.epochs=2", "agent.entropy_coeff=[[0,0.1],[600,0]]"]
TD7 = ["agent=td7", "env=pendulum", "env.kwargs.max_episode_steps=20", "replay.capacity=150"]
TD7 += ["agent.width=8", "agent.embedding_size=8", "agent.batch_size=8", "agent.learning_starts=30"]
TD7 += ["agent.target_every_updates=25"]
CASES = {
    "dqn": [*QUICK, "env=cartpole", "replay.capacity=150", *NORMALIZED],
    "dqn on pictures": [
        *QUICK,
        "env=carla_stub",
        "env.kwargs.size=24",
        "replay.capacity=150",
        "agent.batch_size=4",
    ],
    "dqn with quantiles and shifts": [
        *QUICK,
        "env=gym",
        "env.id=games:Strict",
        "env.kwargs={picture: true, does: several}",
        "env.action_mask=true",
        "env.frame_stack=2",
        "agent.conv_hidden=8",
        "agent.quantiles=4",
        "agent.random_shifts=1",
    ],
    "dqn on two threads": [
        *QUICK,
        "env=cartpole",
        "train.threads=2",
        "agent.hidden=[256,256]",
        "train.envs=3",
    ],
    "ppo": [*PPO, "env=cartpole", "train.envs=3"],
    "ppo, continuous": [*PPO, "env=pendulum"],
    "ppo with masks, memory and pictures": [
        *PPO,
        "env=gym",
        "env.id=games:Strict",
        "env.kwargs={picture: true, does: mixed}",
        "env.action_mask=true",
        "agent.recurrent=lstm",
        "agent.noise_correlation=0.5",
        "train.envs=2",
    ],
    "sac with hindsight": [
        "agent=sac",
        *CONTINUOUS,
        "env=gym",
        "env.id=games:Walk",
        "agent.hindsight=future",
        "agent.noise_correlation=0.5",
        "agent.learn_alpha=false",
    ],
    "sac": ["agent=sac", *CONTINUOUS, "agent.prioritized=true"],
    "td3": ["agent=td3", *CONTINUOUS, "agent.policy_delay=3"],
    "td7": [
        *TD7,
        "agent.policy_checkpoints=true",
        "train.envs=2",
        "agent.assess_more_after_updates=100",
        "agent.assessed_episodes=3",
    ],
    "global random streams": [*QUICK, "env=gym", "env.id=shapes:GlobalRandom", "train.envs=2"],
    "lasting env state": [*QUICK, "env=gym", "env.id=shapes:SavedCurriculum"],
    "noise while acting": [*QUICK, "env=cartpole", "agent.module=own_classes:Noisy", "agent.epsilon=0"],
    "an own agent": ["agent=custom", "agent.target=own_agents:Reinforce", "env=cartpole", "train.envs=2"],
    "dropout": [*QUICK, "env=cartpole", "agent.module=own_classes:DroppingOut", "agent.model.dropout=0.5"],
}


@pytest.mark.parametrize("case", CASES)
def test_resuming_again_and_again_gives_the_unbroken_result(tmp_path, case):
    common = [
        *CASES[case],
        "train.log_every_steps=100",
        "eval.every_steps=250",
        "eval.episodes=1",
        "eval.max_steps=30",
    ]
    unbroken = Trainer(tmp_path / "unbroken", *common, "train.steps=600").train()
    for steps in (37, 331, 455, 600):
        broken = Trainer(
            tmp_path / "broken", *common, f"train.steps={steps}", "checkpoint.every_steps=53"
        ).train()
        if steps == 455:  # As if killed: data and rows run on past the last checkpoint.
            shutil.rmtree(Checkpoints(broken.folder).path(broken.run.step))
    assert broken.result == unbroken.result
    assert broken.folder.best.read_bytes() == unbroken.folder.best.read_bytes()
    assert not broken.sent("inexact", "corrupt")


def test_evaluation_does_not_change_training_and_keeps_the_best(tmp_path, finished):
    trainer = Trainer(tmp_path, *CARTPOLE, "eval.every_steps=100").train()
    assert trainer.result[:2] == finished.result[:2]
    best = max(trainer.sent("evaluation"), key=lambda evaluation: evaluation["mean_return"])
    assert policies.best(trainer.folder).step == best["step"]


def test_a_stop_inside_an_evaluation_loses_no_row(tmp_path):
    overrides = [*CARTPOLE, "eval.every_steps=300"]
    stopped = Trainer(tmp_path / "stopped", *overrides)
    exploit = stopped.parts.agent.exploit

    def stop_in_evaluation(seen):
        stopped.link.stop_asked = bool(stopped.link.heartbeat.read()["evaluating"])
        return exploit(seen)

    stopped.parts.agent.exploit = stop_in_evaluation
    with pytest.raises(Stopped):
        stopped.train()
    resumed = Trainer(tmp_path / "stopped", *overrides).train()
    assert resumed.sent("restored")[0]["step"] == 300
    assert resumed.result == Trainer(tmp_path / "unbroken", *overrides).train().result


def test_another_seed_gives_another_result(tmp_path, finished):
    assert Trainer(tmp_path, *CARTPOLE, "seed=1").train().result[0] != finished.result[0]


@pytest.mark.parametrize("name", ["manifest.json", "state.safetensors", "SHA256SUMS"])
def test_a_corrupt_checkpoint_is_passed_over_and_reported(copy, finished, name):
    flip(copy / "ckpt/400" / name)
    resumed = Trainer(copy, *CARTPOLE).train()
    assert [(each["kind"], each["step"]) for each in resumed.sent("corrupt", "restored")] == [
        ("corrupt", 400),
        ("restored", 200),
    ]
    assert resumed.result == finished.result


def test_a_table_that_a_spreadsheet_saved_over_is_repaired(copy, finished):
    (copy / "episodes.csv").write_text((copy / "episodes.csv").read_text().replace(",", ";"), "utf-8-sig")
    (copy / "metrics.csv").unlink()
    assert Trainer(copy, *CARTPOLE).train().result == finished.result


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        (["env.id=shapes:Curriculum", 'env.ignore_state=["*"]'], "did not give the same episode"),
        (
            ["env.id=shapes:Sign", "env.max_rebuild_steps=5"],
            "its 10 steps are more than env.max_rebuild_steps",
        ),
    ],
)
def test_an_episode_that_cannot_be_rebuilt_is_truncated_and_the_run_says_why(tmp_path, overrides, why):
    Trainer(tmp_path, *QUICK, "env=gym", *overrides, "train.steps=50").train()
    resumed = Trainer(tmp_path, *QUICK, "env=gym", *overrides, "train.steps=70").train()
    assert why in resumed.sent("inexact")[0]["reason"]
    lengths = [row["length"] for row in csv.DictReader(resumed.folder.episodes.open())]
    assert lengths == ["20", "20", "10", "20"]
    last = resumed.parts.replay.read(np.array([49]), 3, 1.0)
    assert last.n_steps[0] == 1
    assert not last.terminated[0]


def test_a_checkpoint_does_not_grow_with_the_replay_data(tmp_path):
    overrides = [
        "env=carla_stub",
        "env.kwargs.noise=1",
        "agent.learning_starts=9999",
        "checkpoint.every_steps=200",
    ]
    trainer = Trainer(tmp_path, *overrides, "train.steps=1000", "checkpoint.keep=2").train()
    sizes = [each["bytes"] for each in trainer.sent("checkpoint")]
    assert max(sizes) - min(sizes) < 2**17
    assert trainer.folder.disk_bytes() > 50 * 2**17
    assert Checkpoints(trainer.folder).steps() == [800, 1000]
    assert max(len(str(path.relative_to(tmp_path))) for path in tmp_path.rglob("*")) <= 60


def test_a_run_starts_from_anothers_weights_if_they_fit(tmp_path, finished):
    policy = policies.latest(finished.folder)
    (tmp_path / "init.safetensors").write_bytes(policy.pack())
    with pytest.raises(Refused, match=r"do not fit.*is \(2, 16\) there and \(2, 8\) here"):
        Trainer(tmp_path, *CARTPOLE, "train.init_from=x", "agent.hidden=[8]").train()
    started = Trainer(tmp_path, *CARTPOLE, "train.init_from=x", "seed=5", "train.steps=10").train()
    assert started.result[0] == finished.result[0]


def test_chosen_info_keys_reach_the_metrics_and_only_learning_sees_clipped_rewards(tmp_path):
    overrides = ["env=gym", "env.id=shapes:Spaced", "env.info_keys=[left,word]", "env.clip_reward=true"]
    trainer = Trainer(tmp_path, *overrides, "train.steps=100", "train.log_every_steps=100").train()
    (row,) = csv.DictReader(trainer.folder.metrics.open())
    assert row["info/left"] == "9.5"
    assert row["info/word"] == ""
    assert float(row["return"]) > 20
    assert trainer.parts.replay.read(np.arange(100), 1, 1.0).rewards.max() == 1
