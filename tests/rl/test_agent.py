import csv
import json

import numpy as np
import onnxruntime
import pytest

from bootstrap import ROOT
from harness import api
from harness.errors import Refused
from harness.storage import policies
from harness.storage.folder import RunFolder
from tests.inprocess import Trainer
from tests.support import ENVS, QUICK, harness

SIGN = ["env=gym", "env.id=shapes:Sign"]


def custom(target):
    return ["agent=custom", f"agent.target={target}"]


@pytest.mark.slow
def test_an_own_agent_gets_the_plan_evaluation_video_and_export(tmp_path):
    own = [*custom("own_agents:Reinforce"), "env=cartpole", f"env.code={ENVS}", "agent.settings.rollout=20"]
    run = api.train(
        [*own, "runtime=local", "train.steps=200", "eval.every_steps=200", f"run.root={tmp_path}"]
    )
    assert run.state == "done", run.message
    assert run.record.exact is True, run.message
    assert run.record.plan["replay_capacity"] == 20, run.message
    assert run.record.peak_bytes < run.record.plan["predicted_peak_bytes"]
    assert sorted(api.load_weights(run.path))[:2] == ["bias", "net.1.bias"]

    (row,) = csv.DictReader((run.path / "metrics.csv").open())
    assert float(row["eval_return"]) == np.mean(
        policies.best(RunFolder(run.path)).judgement.score.returns[:5]
    )
    played = json.loads(harness("eval", run.path, "--episodes=5", "--video", "--json").stdout)
    assert played["returns"] == api.evaluate(run.path, episodes=5).returns
    assert len(played["videos"]) == 5

    seen = np.random.default_rng(0).normal(0, 30, (50, 4)).astype(np.float32)
    (exported,) = onnxruntime.InferenceSession(api.export(run.path).path).run(
        ["action"], {"observation": seen}
    )
    assert list(map(api.load_policy(run.path).act, seen)) == exported.tolist()
    assert set(exported) == {0, 1}


def test_an_own_agent_learns(tmp_path):
    trainer = Trainer(
        tmp_path, *custom("own_agents:Reinforce"), *SIGN, "train.steps=3000", "train.envs=4"
    ).train()
    assert trainer.parts.evaluator.run(0).mean_return > 16


def test_a_tensor_that_greedy_reads_is_part_of_the_policy(tmp_path):
    trained, fresh = (
        Trainer(tmp_path / name, *custom("own_agents:Shifted"), *SIGN).parts.agent for name in "ab"
    )
    trained.shift = trained.shift + 3
    weights = trained.weights()
    fresh.start_from(weights)
    assert fresh.shift.tolist() == [3, 3]
    assert "scratch" not in weights


def test_one_of_ours_under_agent_custom_is_the_same_agent(tmp_path):
    ours = Trainer(tmp_path / "a", "agent=ppo", "agent.rollout_steps=64", *SIGN, "train.steps=128")
    same = Trainer(
        tmp_path / "b",
        *custom("harness.agents:Ppo"),
        "agent.settings.rollout_steps=64",
        *SIGN,
        "train.steps=128",
    )
    assert same.train().result == ours.train().result


def test_a_bonus_is_learned_from_and_never_reported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    settings = ["agent.settings.bonus=100", "agent.settings.rollout_steps=256", "eval.every_steps=256"]
    trainer = Trainer(
        tmp_path, *custom("bonus:CuriousPpo"), *settings, "env=cartpole", "train.steps=256"
    ).train()
    stored = trainer.parts.replay.latest(256)
    assert stored.columns["bonus"].min() > 0.1
    assert stored.rewards == pytest.approx(1 + stored.columns["bonus"])
    episodes = list(csv.DictReader(trainer.folder.episodes.open()))
    assert [float(row["return"]) for row in episodes] == [int(row["length"]) for row in episodes]
    (row,) = csv.DictReader(trainer.folder.metrics.open())
    assert float(row["return"]) == pytest.approx(np.mean([int(row["length"]) for row in episodes]), rel=1e-5)
    score = trainer.parts.evaluator.run(0)
    assert score.returns == score.lengths


def test_what_a_users_learner_logs_is_kept(tmp_path):
    trainer = Trainer(
        tmp_path, *QUICK, "env=cartpole", "agent.learner=own_classes:Logging", "train.steps=250"
    )
    (row,) = csv.DictReader(trainer.train().folder.metrics.open())
    assert row["rows"] == "32"
    assert row["learner/loss"] == "1"
    assert list(row)[-3:] == ["eval_return", "rows", "learner/loss"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*custom("shapes:Sign"), *SIGN], "must be a subclass of harness.rl.Agent"),
        ([*custom("harness.rl:Agent"), *SIGN], "must define explore, greedy, learn"),
        ([*custom("own_agents:Reinforce"), "env=pendulum"], "Reinforce needs discrete actions"),
        (
            [*custom("own_agents:Reinforce"), *SIGN, "agent.settings.rolout=1"],
            "Did you mean agent.settings.rollout",
        ),
        (
            [*custom("own_agents:Reinforce"), *SIGN, "agent.settings.lr=fast"],
            r"agent\.settings\.lr=fast: must be",
        ),
        ([*custom("own_agents:Reinforce"), *SIGN, "agent.lr=1"], "Its own go under agent.settings"),
    ],
)
def test_an_own_agent_that_does_not_fit_is_refused(tmp_path, overrides, message):
    with pytest.raises(Refused, match=message):
        Trainer(tmp_path, *overrides)


def test_a_policy_that_an_export_would_lose_a_part_of_is_refused_before_training(tmp_path):
    with pytest.raises(Refused, match="depends on state that no saved policy holds"):
        api.plan(
            [
                *custom("own_agents:KeepsItsPolicyElsewhere"),
                *SIGN,
                f"env.code={ENVS}",
                "runtime=local",
                f"run.root={tmp_path}",
            ]
        )
