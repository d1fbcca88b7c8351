import numpy as np
import pytest

from harness.envs.goals import ACHIEVED, DESIRED
from harness.errors import HarnessError
from harness.job import Hindsight
from tests.inprocess import Trainer
from tests.support import ENVS

WALK = ["agent=td3", "env=gym", "env.id=games:Walk", "train.envs=3", "eval.every_steps=0"]
BITS = [
    "agent=dqn",
    "env=gym",
    "agent.gamma=0.8",
    "agent.hidden=[128]",
    "agent.batch_size=64",
    "agent.lr=0.003",
    "agent.prioritized=false",
    "eval.every_steps=0",
    "replay.capacity=10000",
]


@pytest.mark.parametrize("longest", [1, 9, 200])
@pytest.mark.parametrize("goals", ["future", "final"])
def test_a_goal_comes_from_later_in_its_own_episode_with_the_envs_reward(tmp_path, longest, goals):
    more = f"env.kwargs.longest={longest}", "env.frame_stack=2", "train.steps=900", "replay.capacity=600"
    replay = Trainer(tmp_path, *WALK, *more).train().parts.replay
    numbers = np.repeat(np.arange(*replay.window), 4)
    plain = replay.read(numbers, 3, 0.5)
    batch = replay.read(numbers, 3, 0.5, Hindsight(goals, 0.75))
    rows = batch.observations[DESIRED][:, 0, 0] >= 0
    assert rows.mean() == pytest.approx(0.75, abs=0.03)
    assert np.array_equal(batch.rewards[~rows], plain.rewards[~rows])

    reached = batch.next_observations[ACHIEVED][rows, -1]
    goal = batch.observations[DESIRED][rows, -1]
    assert (batch.observations[DESIRED][rows] == goal[:, None]).all()
    assert (batch.next_observations[DESIRED][rows] == goal[:, None]).all()
    assert np.array_equal(reached, batch.observations[ACHIEVED][rows, -1] - [0, 1])
    assert np.array_equal(goal[:, 0], reached[:, 0])
    assert set(batch.n_steps[rows]) == {1}
    ahead = -batch.rewards[rows]
    left = np.minimum(reached[:, 1], (replay.window[1] - 1 - numbers[rows]) // 3)
    assert np.array_equal(ahead, reached[:, 1] - goal[:, 1])
    assert (ahead >= 0).all()
    assert (ahead <= left).all()
    assert ahead.mean() == pytest.approx(left.mean() / (2 if goals == "future" else 1), rel=0.06)


def test_ten_bits_are_flipped_with_hindsight_and_not_without(tmp_path):
    scores = []
    for goals in ("future", "null"):
        task = "env.id=examples.puzzles:BitFlip", f"agent.hindsight={goals}", "train.steps=10000"
        evaluator = Trainer(tmp_path / goals, *BITS, *task).train().parts.evaluator
        scores.append(np.mean([evaluator.play(seed, 10)[0] for seed in range(100)]))
    with_hindsight, without = scores
    assert with_hindsight >= 0.9
    assert without < 0.2


@pytest.mark.parametrize("size", [1, 4, 5])
def test_a_reward_that_takes_no_batch_is_asked_goal_by_goal(tmp_path, size):
    pool = Trainer(tmp_path, *BITS, "env.id=games:OneByOne", "env.kwargs.bits=4").pool
    achieved = np.eye(size, 4, dtype=np.int8)
    rewards, terminated = pool.judge_goals(achieved, achieved[[0] * size])
    assert rewards.tolist() == [1] + [0] * (size - 1)
    assert terminated is None


def test_a_relabelled_step_gets_what_a_reward_wrapper_makes_of_its_reward(tmp_path):
    wrapper = "env.wrappers=[{_target_: gymnasium.wrappers.ClipReward, min_reward: -2, max_reward: -0.5}]"
    rewards = []
    for name, more in {"plain": [], "wrapped": [wrapper]}.items():
        replay = Trainer(tmp_path / name, *WALK, *more, "train.steps=90").train().parts.replay
        rewards.append(replay.read(np.arange(*replay.window), 1, 0.5, Hindsight("final", 1)).rewards)
    assert rewards[0].min() < -2
    assert np.array_equal(rewards[1], rewards[0].clip(-2, -0.5))


def test_rewards_that_no_relabelled_step_could_get_are_refused(tmp_path):
    replay = Trainer(tmp_path, *WALK, "env.kwargs.bonus=0.25", "train.steps=90").train().parts.replay
    with pytest.raises(HarnessError, match="would be missing from relabelled steps"):
        replay.read(np.arange(*replay.window), 1, 0.5, Hindsight("final", 1))


def test_an_env_without_goals_is_refused(tmp_path):
    with pytest.raises(HarnessError, match="achieved_goal and desired_goal"):
        Trainer(tmp_path, "env=cartpole", "agent.hindsight=final", "agent.learning_starts=1").train()


@pytest.mark.slow
def test_a_sidecar_that_names_the_rewards_can_be_lost_and_stopped(new_run, tmp_path):
    task = [*BITS, "env.id=games:OneByOne", "agent.hindsight=future", "agent.learning_starts=100"]
    task += ["agent.updates_at_once=4", "train.steps=1500", "checkpoint.every_steps=200"]
    run = new_run(*task, f"env.code={ENVS}", "env.sidecar=true", "runtime=local").start()
    assert run.until(lambda: run.events("checkpoint")), run.output
    run.job("sim").kill()
    run.until(lambda: len(run.events("checkpoint")) > 1)
    run.supervisor.terminate()
    assert run.wait() == 130
    assert run.resume().wait() == 0
    assert run.record["sim_restarts"] == 1
    assert run.record["exact"]
    assert run.result == Trainer(tmp_path / "alone", *task).train().result
