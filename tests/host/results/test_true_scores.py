"""`eval` and `report` give the true score of envs whose true score is known."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

from harness import api
from harness.config import frozen, schema
from harness.storage import policies, record
from harness.storage.folder import RunFolder
from tests.support import ENVS, harness

COMMON = ["agent=dqn", "agent.hidden=[8]", "env=gym", f"env.code={ENVS}", "runtime=local", "budget=small"]


def train(root, env, *overrides):
    run = api.train([*COMMON, f"env.id={env}", "train.steps=200", f"run.root={root}", *overrides])
    assert run.state == "done", run.message
    return run.path


def summary(path):
    with (api.report(path).parent / "summary.csv").open() as file:
        return {row["measure"]: row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return train(tmp_path_factory.mktemp("long"), "score_envs:Long")


@pytest.fixture(scope="module")
def levels(tmp_path_factory):
    often = ["eval.every_steps=30", "checkpoint.snapshot_every_steps=30", "eval.best_episodes=5"]
    return train(tmp_path_factory.mktemp("levels"), "score_envs:Levels", *often)


def test_a_long_episode_is_played_to_its_end_and_a_cut_one_is_named(long):
    whole = api.evaluate(long, episodes=1)
    assert whole.mean_return == -3000
    assert whole.cut_at is None
    cut = api.evaluate(long, ["eval.max_steps=500"], episodes=1)
    assert "cut at 500 steps" in cut.describe()
    rows = summary(long)
    assert rows["final policy"]["mean"] == "-3000.0"
    assert rows["final policy, eval.max_steps=500, cut at 500 steps"]["cut_at"] == "500"
    for name in ("summary.tex", "index.html"):
        assert "mean cut return" in (long / "report" / name).read_text()


def test_an_old_run_gets_the_new_score_beside_its_old_one(long, tmp_path):
    folder = RunFolder(shutil.copytree(long, tmp_path / "old", ignore=shutil.ignore_patterns("evals")))
    run = record.read(folder)
    config = schema.validate(run.config).but(env={"score": None}, eval={"max_steps": 2000})
    run.config = config.plain()
    folder.record.write_bytes(run.dump())
    folder.config.write_bytes(frozen.dump(config))
    old = {
        "policy": "latest",
        "step": 200,
        "weights_sha256": run.weights_sha256,
        "episodes": 1,
        "changes": {},
    }
    folder.evaluations.mkdir()
    (folder.evaluations / "200-0.json").write_text(json.dumps(old | {"returns": [-2000], "lengths": [2000]}))

    (found,) = api.evaluate_all(tmp_path, episodes=1).runs
    assert found.evaluation.mean_return == -3000
    means = {measure: row["mean"] for measure, row in summary(folder.path).items()}
    assert means == {"final policy": "-3000.0", "final policy, scored the old way": "-2000.0"}


def test_eval_plays_none_of_the_episodes_that_chose_the_policy(tmp_path):
    path = train(tmp_path, "score_envs:Luck", "eval.every_steps=50")
    chose = policies.best(RunFolder(path)).judgement.score.returns
    first = api.evaluate(path, best=True, episodes=400)
    other = api.evaluate(path, ["eval.seed=1"], best=True, episodes=20)
    assert len(chose) == 20
    assert len({*chose, *first.returns, *other.returns}) == 440
    assert abs(first.mean_return) < 3 * first.std_return / 20


@pytest.mark.parametrize(
    ("choice", "overrides", "score"),
    [
        ({}, [], -10),
        ({"best": True}, [], -10),
        ({"step": 30}, [], 10),
        ({"step": 30}, ["eval.env_state=latest"], -10),
        ({}, ["eval.env_state=initial"], 10),
    ],
)
def test_a_curriculum_is_judged_in_the_state_that_training_reached(levels, choice, overrides, score):
    assert api.evaluate(levels, overrides, episodes=6, **choice).returns == [score] * 6


def test_an_old_snapshot_has_no_state_and_is_played_in_the_latest_under_that_name(levels, tmp_path):
    folder = RunFolder(shutil.copytree(levels, tmp_path / "old", ignore=shutil.ignore_patterns("evals")))
    path = policies.snapshot_paths(folder)[30]
    policies.write(path, replace(policies.read(path), holds_env_state=False))
    assert api.evaluate(folder.path, step=30, episodes=1).mean_return == -10
    assert "policy of step 30, eval.env_state=latest" in summary(folder.path)


def test_an_argument_that_the_trained_state_would_undo_is_refused(levels):
    with pytest.raises(api.Refused, match=r"add eval\.env_state=initial"):
        api.evaluate(levels, ["+env.kwargs.episodes=0"])


def test_where_episodes_fail_there_is_no_score_and_the_exit_code_says_so(tmp_path):
    path = train(tmp_path, "score_envs:Fragile", "env.kwargs.fragile=true", "env.skip_failing_episodes=true")
    alone = harness("eval", path)
    assert alone.returncode == 1
    assert alone.stdout.startswith("No score for the policy of step 200")
    assert "the physics blew up" in alone.stdout
    many = api.evaluate_all(tmp_path)
    assert many.exit_code == 1
    assert many.runs[0].evaluation.mean_return is None
    (row,) = summary(path).values()
    assert row["mean"] == ""
    assert row["failed"] == "1"
    assert row["left_out"] == "1"
