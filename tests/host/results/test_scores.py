import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from harness.errors import Refused
from harness.host.results import estimates, groups, score_tables, scores
from harness.storage import evaluations
from tests.host.results.summaries import made_up


@pytest.fixture
def evaluated(tmp_path):
    """Makes a run for each return, with that as its kept evaluation."""
    runs = []

    def add(returns, *overrides, step=100, swept=None):
        first = made_up(tmp_path, "env=gym", *overrides, swept=swept)
        for seed, each in enumerate(returns):
            path = tmp_path / str(len(runs))
            path.mkdir()
            record = first.record.model_copy(update={"config": first.record.config | {"seed": seed}})
            run = replace(first, folder=type(first.folder)(path), record=record)
            runs.append(run)
            known = {"policy": "latest", "step": step, "weights_sha256": "", "episodes": 2, "changes": {}}
            evaluations.keep(run.folder, evaluations.Kept(**known, returns=[each - 1, each + 1], lengths=[]))
        return runs

    return add


def tables(runs, scale=None):
    found = score_tables.files(scores.measures(groups.groups(runs), scale))
    return {
        name: list(csv.DictReader(io.StringIO(text.decode()))) if name.endswith("csv") else text.decode()
        for name, text in found.items()
    }


def test_an_interval_is_near_the_normal_one_for_many_seeds_and_absent_for_few():
    sample = np.random.default_rng(0).normal(10, 2, 200)
    found = estimates.mean(sample)
    assert (found.high - found.low) / 2 == pytest.approx(1.96 * stats.sem(sample), rel=0.05)
    assert estimates.mean(sample[::-1]) == found
    assert estimates.mean([1, 2, 3, 6]) == estimates.Estimate(3)


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert estimates.interquartile_mean([[-1000, 1, 2, 3], [0, 4, 5, 1000]]).value == 2.5


def test_a_probability_of_beating_is_mann_and_whitneys_and_each_task_counts_alike():
    ours = [[1, 2, 3, 4, 4], [9] * 7]
    theirs = [[2, 4, 0, 8, 1, 1], [0] * 5]
    found = estimates.probability_of_beating(ours, theirs)
    assert found.value == pytest.approx((stats.mannwhitneyu(ours[0], theirs[0]).statistic / 30 + 1) / 2)
    assert found.low == pytest.approx(0.49, abs=0.005)
    assert found.high == pytest.approx(0.95, abs=0.005)


def test_agents_are_compared_over_envs_on_their_own_scale_or_the_users(evaluated):
    evaluated([0, 10, 20, 30, 40], "agent=dqn", "env.id=A")
    evaluated([60, 70, 80, 90, 100], "agent=ppo", "env.id=A")
    evaluated([-5] * 5, "agent=dqn", "env.id=B")
    runs = evaluated([-5] * 5, "agent=ppo", "env.id=B")
    found = tables(runs)
    assert [(row["agent"], row["env"], float(row["mean"])) for row in found["summary.csv"]] == [
        ("dqn", "A", 20),
        ("ppo", "A", 80),
        ("dqn", "B", -5),
        ("ppo", "B", -5),
    ]
    assert [(row["agent"], row["over"], row["chance"]) for row in found["chances.csv"]] == [
        ("ppo", "dqn", "0.75")
    ]
    scaled = tables(runs, {"A": (0, 200), "B": (-5, 0)})["overall.csv"]
    assert [float(row["interquartile_mean"]) for row in scaled] == pytest.approx([1.05 / 6, 0.15 / 6])
    with pytest.raises(Refused, match="no line for B"):
        tables(runs, {"A": (0, 1)})
    with pytest.raises(Refused, match="would do nothing"):
        tables(runs[:10], {"A": (0, 1)})


def test_an_evaluation_of_an_earlier_step_is_not_the_final_score(evaluated):
    (row,) = tables(evaluated([500], "env.id=A", step=50))["summary.csv"]
    assert row["measure"] == "end of training, not a score"
    assert row["mean"] == "7.0"
    assert row["low"] == ""


def test_a_swept_value_stays_text_in_a_spreadsheet_and_in_latex(evaluated):
    for text in (r"=1+\input{x}_%", "b"):
        runs = evaluated([1, 2], "env.id=A", swept={"env.kwargs.name": ""})
        for run in runs[-2:]:
            run.record.config["env"]["kwargs"] = {"name": text}
    found = tables(runs)
    assert found["summary.csv"][0]["env.kwargs.name"] == r"'=1+\input{x}_%"
    assert r"& =1+\textbackslash{}input\{x\}\_\% & 2 & $1.50$ & $(1.00, 2.00)$" in found["summary.tex"]


@pytest.mark.parametrize("text", ["A: [5, 1]", "A: 5", "- A", "A: [0, .inf]"])
def test_a_bad_scale_is_refused_with_an_example(tmp_path, text):
    path = tmp_path / "scale.yaml"
    path.write_text(text)
    with pytest.raises(Refused, match=r"scale\.yaml: .* as in `CartPole-v1"):
        scores.read_scale(path)


def test_a_variant_in_one_env_leaves_the_others_compared(evaluated):
    for agent, env, lr in [
        ("dqn", "A", 1),
        ("dqn", "B", 1),
        ("ppo", "A", 3),
        ("ppo", "B", 4),
        ("dqn", "A", 2),
    ]:
        runs = evaluated([lr, 2 * lr], f"agent={agent}", f"env.id={env}", f"agent.lr=0.{lr}")
    (measure,) = scores.measures(groups.groups(runs), None)
    assert [(each.method, each.over) for each in measure.chances] == [("ppo", "dqn, agent.lr=0.1")]
    assert measure.incomplete == ["dqn, agent.lr=0.2"]


def test_a_second_look_at_one_seed_changes_no_table(evaluated):
    def look(run, policy, step, returns):
        known = {
            "policy": policy,
            "step": step,
            "weights_sha256": "",
            "episodes": len(returns),
            "changes": {},
        }
        evaluations.keep(run.folder, evaluations.Kept(**known, returns=returns, lengths=[]))

    runs = evaluated([10, 20], "env.id=A")
    for run in runs:
        look(run, "50", 52, [5])
    before = tables(runs)
    look(runs[0], "latest", 100, [9, 11, 500])
    look(runs[0], "52", 52, [5])
    assert tables(runs) == before
