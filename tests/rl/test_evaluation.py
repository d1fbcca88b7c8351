"""Evaluation during training: what its scores are, where they go, and which policy it keeps as the best."""

import csv
import shutil

import judged
import pytest

from harness.storage import policies, scoring
from harness.storage.checkpoints import Checkpoints
from harness.storage.policies import Policy
from harness.storage.scoring import Episode, Score
from harness.util import seeds
from harness.worker.protocol.link import Stopped
from tests.inprocess import Trainer
from tests.support import QUICK

SWITCHES = ["agent=custom", "agent.target=judged:Switches", "env=gym", "eval.every_steps=100"]


def column(trainer, name):
    with trainer.folder.metrics.open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def stop_at(target):
    return f"callbacks=[{{_target_: harness.rl.StopAtReturn, target: {target}}}]"


def test_an_episode_is_played_to_the_envs_own_end(tmp_path):
    trainer = Trainer(tmp_path, *SWITCHES, "env.id=score_envs:Long", "train.steps=100", "eval.episodes=1")
    assert column(trainer.train(), "eval_return") == [-3000]


def test_an_episode_as_long_as_those_of_training_is_not_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "TRAINING_HORIZON_STEPS", 50)
    lasting = [*SWITCHES, "env.id=judged:Lasting", "env.kwargs.length=150", "eval.episodes=1"]
    Trainer(tmp_path, *lasting, "train.steps=170").train()
    resumed = Trainer(tmp_path, *lasting, "train.steps=200").train()
    assert column(resumed, "eval_return") == [-150]


def test_a_declared_time_limit_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "TRAINING_HORIZON_STEPS", 50)
    trainer = Trainer(
        tmp_path, *QUICK, "env=gym", "env.id=MountainCar-v0", "train.steps=9", "eval.every_steps=9"
    )
    assert column(trainer.train(), "eval_return") == [-200]


def test_an_endless_env_is_cut_at_a_bounded_cost_and_everything_says_so(tmp_path):
    endless = ["agent=dqn", "env=gym", "env.id=judged:Endless", "eval.every_steps=100"]
    trainer = Trainer(tmp_path, *endless, "train.steps=200", stop_at(1000))
    judged.Endless.steps_taken = 0
    trainer.train()
    assert judged.Endless.steps_taken == 100 + 10_000 + 19 * 1000
    assert column(trainer, "eval_return") == []
    assert column(trainer, "eval_return_cut_at_1000") == [1000]
    assert trainer.sent("evaluation")[0]["cut_at"] == 1000
    assert "1000 (cut at 1,000 steps)" in trainer.run.end_reason


def test_the_users_own_limit_is_named_only_if_it_cuts(tmp_path):
    sign = [*SWITCHES, "env.id=judged:Lasting", "env.kwargs.length=10"]
    Trainer(tmp_path, *sign, "train.steps=100", "eval.max_steps=10").train()
    trainer = Trainer(tmp_path, *sign, "train.steps=200", "eval.max_steps=9").train()
    assert column(trainer, "eval_return") == [-10]
    assert column(trainer, "eval_return_cut_at_9") == [-9]


def test_once_an_episode_has_no_end_the_longer_ones_before_it_are_cut_alike():
    lengths = [5000, None, 300, None]

    def play(episode, max_steps):
        length = lengths[episode]
        return Episode.of([1.0] * (length or max_steps or 10_000), has_ended=bool(length))

    assert Score(None).extended(play, 1).returns == [5000]
    score = Score(None).extended(play, 4)
    assert score.returns == [1000, 1000, 300, 1000]
    assert score.lengths == [1000, 1000, 300, 1000]


def test_a_wrapper_of_rewards_leaves_the_score_as_it_is(tmp_path):
    wrapped = ["env=cartpole", "env.wrappers=[gymnasium.wrappers.NormalizeReward]"]
    score = Trainer(tmp_path, *QUICK, *wrapped, "train.steps=50").train().parts.evaluator.run(0)
    assert score.returns == score.lengths


def test_failed_episodes_give_no_score_no_best_policy_and_no_stop(tmp_path):
    fragile = [*SWITCHES, "env.id=judged:FragileInEvaluation", "eval.episodes=10"]
    trainer = Trainer(tmp_path, *fragile, "train.steps=150", stop_at(5)).train()
    (sent,) = trainer.sent("evaluation")
    assert sent["episodes"] > 0
    assert sent["mean_return"] is None
    assert column(trainer, "eval_return") == []
    assert column(trainer, "eval_failed_episodes") == [sent["failed_episodes"]]
    assert trainer.run.end_reason is None
    assert policies.best(trainer.folder) is None


@pytest.mark.parametrize(("state", "score"), [("trained", -10), ("initial", 10)])
def test_a_curriculum_is_judged_where_training_stands(tmp_path, state, score):
    levels = [*SWITCHES, "env.id=score_envs:Levels", f"eval.env_state={state}"]
    trainer = Trainer(tmp_path, *levels, "train.steps=200", stop_at(5)).train()
    assert column(trainer, "eval_return")[0] == score
    assert trainer.run.step == (100 if score > 5 else 200)


@pytest.mark.parametrize(("good", "best_step"), [(0, 100), (1, 200)])
def test_the_best_policy_plays_again_once_the_curriculum_has_moved(tmp_path, good, best_step):
    trainer = Trainer(
        tmp_path, *SWITCHES, "env.id=judged:Harder", f"env.kwargs.good={good}", "train.steps=200"
    )
    assert column(trainer.train(), "eval_return") == [101 - good, good]
    best = policies.best(trainer.folder)
    assert best.step == best_step
    assert best.mean_return == 1


def test_five_lucky_episodes_do_not_make_a_policy_the_best(tmp_path):
    lucky = [seeds.of_episode(0, seeds.Stream.EVALUATION, 0, episode) for episode in range(5)]
    env = ["env.id=judged:PaysFirstOthers", f"env.kwargs.lucky={lucky}"]
    trainer = Trainer(tmp_path, *SWITCHES, *env, "train.steps=200").train()
    assert column(trainer, "eval_return") == [0, 1]
    assert policies.best(trainer.folder).step == 100


def test_after_a_change_of_conditions_the_best_policy_plays_again(tmp_path):
    lasting = [*SWITCHES, "env.id=judged:Lasting", "env.kwargs.length=10"]
    Trainer(tmp_path, *lasting, "train.steps=100").train()
    trainer = Trainer(tmp_path, *lasting, "train.steps=200", "eval.max_steps=3").train()
    best = policies.best(trainer.folder)
    assert best.step == 100
    assert best.mean_return == -3


def test_a_change_of_conditions_is_no_lack_of_improvement(tmp_path):
    lasting = [*SWITCHES, "env.id=judged:Lasting", "env.kwargs.length=10"]
    lasting.append("callbacks=[{_target_: harness.rl.StopWithoutImprovement, patience: 1}]")
    Trainer(tmp_path, *lasting, "train.steps=100", "eval.max_steps=3").train()
    assert Trainer(tmp_path, *lasting, "train.steps=500").train().run.step == 300


def test_a_best_score_that_was_taken_the_old_way_is_not_compared(tmp_path):
    first = Trainer(tmp_path, *SWITCHES, "env.id=judged:Pays", "train.steps=100").train()
    first.folder.best.write_bytes(Policy(first.parts.agent.weights(), 100, mean_return=99).pack())
    Trainer(tmp_path, *SWITCHES, "env.id=judged:Pays", "train.steps=200").train()
    assert policies.best(first.folder).step == 200


def test_the_final_policy_is_a_candidate_and_more_steps_still_give_the_unbroken_result(tmp_path):
    pays = [*SWITCHES, "env.id=judged:Pays"]
    short = Trainer(tmp_path / "more", *pays, "train.steps=170").train()
    assert policies.best(short.folder).step == 170
    longer = Trainer(tmp_path / "more", *pays, "train.steps=300").train()
    unbroken = Trainer(tmp_path / "unbroken", *pays, "train.steps=300").train()
    assert longer.result == unbroken.result
    assert longer.folder.best.read_bytes() == unbroken.folder.best.read_bytes()


@pytest.mark.parametrize(
    "agent",
    [
        ["agent=dqn", "agent.learning_starts=20", "env.id=score_envs:Levels"],
        ["agent=dqn", "agent.learning_starts=20", "agent.compiled=false", "env.id=score_envs:Levels"],
        ["agent=dqn", "agent.learning_starts=20", "train.overlap=true", "env.id=score_envs:Levels"],
        [
            "agent=ppo",
            "agent.rollout_steps=64",
            "agent.normalize_observations=true",
            "env.id=score_envs:Levels",
        ],
        ["agent=ppo", "agent.rollout_steps=64", "agent.recurrent=gru", "env.id=score_envs:Levels"],
    ],
    ids=["compiled", "torch", "overlap", "normalized", "recurrent"],
)
def test_lending_the_agent_to_the_best_policy_changes_no_weight(tmp_path, agent):
    common = [*agent, "env=gym", "agent.hidden=[8]", "train.steps=250", "eval.episodes=1"]
    plain = Trainer(tmp_path / "plain", *common, "eval.every_steps=0").train()
    evaluated = Trainer(tmp_path / "evaluated", *common, "eval.every_steps=40").train()
    assert any(each["episode"] >= 4 for each in evaluated.sent("evaluated"))  # The best policy played again.
    assert evaluated.result[:2] == plain.result[:2]


def test_a_stretch_that_is_run_again_leaves_the_same_best_policy(tmp_path):
    harder = [
        *SWITCHES,
        "env.id=judged:Harder",
        "train.steps=330",
        "checkpoint.every_steps=90",
        "checkpoint.keep=9",
    ]
    first = Trainer(tmp_path, *harder).train()
    best = first.folder.best.read_bytes()
    for step in (180, 270, 330):
        shutil.rmtree(Checkpoints(first.folder).path(step))
    assert Trainer(tmp_path, *harder).train().folder.best.read_bytes() == best


def test_an_old_runs_new_scores_get_a_column_of_their_own(tmp_path):
    trainer = Trainer(tmp_path, *SWITCHES, "env.id=judged:Pays", "train.steps=200", "env.score=null").train()
    assert column(trainer, "eval_return") == []
    assert column(trainer, "eval_score") == [0, 1]


def test_a_stop_while_the_final_policy_is_judged_loses_nothing(tmp_path):
    pays = [*SWITCHES, "env.id=judged:Pays", "train.steps=170"]
    stopped = Trainer(tmp_path, *pays)
    play_episode = stopped.parts.evaluator.play_episode

    def stop_at_the_end(*arguments):
        stopped.link.stop_asked = stopped.run.step == 170
        return play_episode(*arguments)

    stopped.parts.evaluator.play_episode = stop_at_the_end
    with pytest.raises(Stopped):
        stopped.train()
    assert policies.best(stopped.folder).step == 100
    assert policies.best(Trainer(tmp_path, *pays).train().folder).step == 170
