"""A reported return is the env's own, whatever wrappers do to the rewards that the agent learns from."""

import csv

import numpy as np
import pytest

from harness.envs.outcomes import Outcome
from tests.inprocess import Trainer
from tests.support import QUICK

NORMALIZED = "env.wrappers=[gymnasium.wrappers.NormalizeReward]"
CARTPOLES = {
    "one env": ["env=cartpole", NORMALIZED],
    "a batch": ["env=cartpole", NORMALIZED, "train.envs=3"],
    "several hosts": ["env=cartpole", NORMALIZED, "train.envs=2", "train.runners=2"],
    "wrapped by its factory": ["env=gym", "env.id=rewards:normalized_cartpole"],
    "a wrapper with its own step": ["env=cartpole", "env.wrappers=[rewards:Bonus]"],
    "a vector wrapper": [
        "env=cartpole",
        "env.vector=true",
        "train.envs=3",
        "env.wrappers=[gymnasium.wrappers.vector.NormalizeReward]",
    ],
    "wrappers inside a vector env": ["env=gym", "env.id=rewards:in_sync", "env.vector=true", "train.envs=3"],
}


def episodes_of(trainer):
    with trainer.folder.episodes.open() as file:
        return [(float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]


def play_in_evaluation(pool):
    pool.call_evaluation_env("reset", 1, pool.call_evaluation_env("describe")["carry"])
    outcomes = [Outcome(*pool.call_evaluation_env("step", np.array(0)))]
    while not outcomes[-1].done:
        outcomes.append(Outcome(*pool.call_evaluation_env("step", np.array(0))))
    return sum(each.score for each in outcomes), len(outcomes)


@pytest.mark.parametrize("case", CARTPOLES)
def test_cartpole_returns_one_for_each_step(tmp_path, case):
    trainer = Trainer(tmp_path, *QUICK, *CARTPOLES[case], "train.steps=240").train()
    episodes = episodes_of(trainer)
    assert len(episodes) > 3
    assert all(total == length for total, length in episodes)
    assert not np.allclose(trainer.parts.replay.latest(50).rewards, 1)
    total, length = play_in_evaluation(trainer.pool)
    assert total == length


def test_the_wrapped_rewards_are_reported_when_they_are_the_task(tmp_path):
    overrides = [*CARTPOLES["a wrapper with its own step"], "env.score=wrapped", "train.steps=100"]
    trainer = Trainer(tmp_path, *QUICK, *overrides).train()
    assert {total / length for total, length in episodes_of(trainer)} == {3}
    total, length = play_in_evaluation(trainer.pool)
    assert total == 3 * length


def test_a_wrapper_that_repeats_actions_loses_no_reward(tmp_path):
    trainer = Trainer(tmp_path, "env=gym", "env.id=score_envs:Long", "env.wrappers=[rewards:LastOfFour]")
    assert play_in_evaluation(trainer.pool) == (-3000, 750)


def test_evaluation_plays_on_after_a_lost_life(tmp_path):
    trainer = Trainer(tmp_path, "env=gym", "env.id=score_envs:Long", "env.wrappers=[rewards:EpisodicLife]")
    assert play_in_evaluation(trainer.pool) == (-3000, 3000)


def test_rewards_that_are_changed_in_other_processes_are_refused(tmp_path):
    with pytest.raises(Exception, match="own rewards cannot be read"):
        Trainer(tmp_path, "env=gym", "env.id=rewards:in_processes", "env.vector=true")
