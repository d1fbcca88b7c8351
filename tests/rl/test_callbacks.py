import csv

import pytest

from harness.errors import Refused
from tests.inprocess import Trainer
from tests.support import QUICK

SIGN = [*QUICK, "env=gym", "env.id=shapes:Sign", "eval.every_steps=200", "eval.episodes=2", "train.envs=2"]


def test_callbacks_are_called_log_keep_their_state_and_end_the_run(tmp_path):
    overrides = [*SIGN, "callbacks=[{_target_: own_agents.Counting, until: 24}]"]
    unbroken = Trainer(tmp_path / "a", *overrides).train()
    for steps in (130, 410, 9000, 9999):
        broken = Trainer(tmp_path / "b", *overrides, f"train.steps={steps}").train()
    assert broken.result == unbroken.result
    assert broken.run.step == 480
    assert broken.run.end_reason == "Enough episodes."
    *rows, last = csv.DictReader(broken.folder.metrics.open())
    assert last["steps"] == "480"
    assert last["episodes"] == "24"
    assert last["updates"] == "96"
    assert last["evaluations"] == "2"
    assert [(row["step"], row["longest"]) for row in rows] == [("200", "20"), ("250", ""), ("400", "20")]
    assert unbroken.result[:2] == Trainer(tmp_path / "c", *SIGN, "train.steps=480").train().result[:2]


def test_a_run_stops_at_the_first_evaluation_that_reaches_the_target(tmp_path):
    trainer = Trainer(
        tmp_path, *SIGN, "agent.gamma=0", "callbacks=[{_target_: harness.rl.StopAtReturn, target: 17}]"
    ).train()
    *before, last = trainer.sent("evaluation")
    assert last["step"] == trainer.sent("checkpoint")[-1]["step"]
    assert last["mean_return"] >= 17
    assert all(each["mean_return"] < 17 for each in before)


def test_a_target_for_training_waits_for_enough_episodes(tmp_path):
    stop = "callbacks=[{_target_: harness.rl.StopAtReturn, target: 1, on: training, episodes: 6}]"
    assert Trainer(tmp_path, *SIGN, stop).train().run.step == 6 * 20


def test_a_run_stops_when_it_no_longer_improves_also_across_a_restart(tmp_path):
    arguments = "patience: 2, min_gain: 99, after_steps: 400"
    stop = f"callbacks=[{{_target_: harness.rl.StopWithoutImprovement, {arguments}}}]"
    Trainer(tmp_path, *SIGN, stop, "train.steps=700").train()
    assert Trainer(tmp_path, *SIGN, stop).train().run.step == 800


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["callbacks=shapes.Sign"], "must be a subclass of harness.rl.Callback"),
        (["callbacks=own_agents.Misnamed"], "on_episode_end would never be called"),
        (["callbacks=harness.rl.StopAtReturn"], "missing a required argument: 'target'"),
        (["callbacks=[{_target_: harness.rl.StopAtReturn, target: high}]"], "target=high"),
        (["callbacks=harness.rl.StopWithoutImprovement", "eval.every_steps=0"], "Set eval.every_steps"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(tmp_path, overrides, message):
    with pytest.raises(Refused, match=message):
        Trainer(tmp_path, *SIGN, *overrides)


def test_on_start_sees_the_globals_of_the_checkpoint(tmp_path, monkeypatch):
    counting = [*SIGN, "callbacks=[plain_agents.CountsInAGlobal]"]
    monkeypatch.setattr("plain_agents.turns", 0)
    Trainer(tmp_path, *counting, "train.steps=60").train()
    monkeypatch.setattr("plain_agents.turns", 0)
    assert Trainer(tmp_path, *counting, "train.steps=80").parts._callbacks[0].seen == 30
