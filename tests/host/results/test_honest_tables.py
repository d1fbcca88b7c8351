"""What the report makes of seeds that failed, were cut, or never became a run."""

import csv
import io
import json
import shutil

import numpy as np

from harness import api
from harness.host.results import curves, groups, score_tables, scores
from harness.storage import evaluations, sweeps
from harness.storage.folder import SweepFolder
from tests.host.results.summaries import made_up


def evaluated(root, seed, *overrides, **result):
    path = root / str(len(list(root.iterdir())))
    path.mkdir()
    run = made_up(path, "env=gym", "env.id=A", f"seed={seed}", *overrides)
    known = {"policy": "latest", "step": 100, "weights_sha256": "", "episodes": 1, "changes": {}}
    evaluations.keep(run.folder, evaluations.Kept(**known, lengths=[], **result))
    return run


def tables(runs):
    found = groups.groups(runs)
    files = score_tables.files(scores.measures(found, None), found)
    return {name: list(csv.DictReader(io.StringIO(text.decode()))) for name, text in files.items()}


def test_one_seed_with_failed_episodes_leaves_its_group_without_a_mean_or_a_rank(tmp_path):
    runs = [evaluated(tmp_path, seed, "agent=ppo", returns=[1]) for seed in range(2)]
    runs.append(evaluated(tmp_path, 0, returns=[10]))
    runs.append(evaluated(tmp_path, 1, returns=[10], failed_episodes=1))
    found = tables(runs)
    assert [row["mean"] for row in found["summary.csv"]] == ["", "1.0"]
    assert [row["failed"] for row in found["summary.csv"]] == ["1", "0"]
    assert "chances.csv" not in found


def test_if_one_run_is_cut_all_in_its_task_are_and_each_table_says_so(tmp_path):
    runs = [
        evaluated(tmp_path, 0, returns=[1000], cut_at=1000),
        evaluated(tmp_path, 0, "agent=ppo", returns=[9000], returns_if_cut=[990]),
        evaluated(tmp_path, 0, "env.id=B", returns=[5000], returns_if_cut=[1]),
        evaluated(tmp_path, 0, "env.id=B", "agent=ppo", returns=[4000], returns_if_cut=[2]),
    ]
    found = tables(runs)
    assert [float(row["mean"]) for row in found["summary.csv"]] == [1000, 990, 5000, 4000]
    assert [row["cut_at"] for row in found["summary.csv"]] == ["1000", "1000", "", ""]
    for name in ("summary.csv", "overall.csv", "chances.csv"):
        assert {row["measure"] for row in found[name]} == {"final policy, cut at 1,000 steps"}


def test_five_seeds_with_the_top_score_get_an_interval_from_what_training_saw(tmp_path):
    runs = [evaluated(tmp_path, seed, returns=[500]) for seed in range(5)]
    runs[0].folder.episodes.write_text("step,return,length\n10,10,10\n")
    (row,) = tables(runs)["summary.csv"]
    assert 220 < float(row["low"]) < 270
    assert float(row["high"]) == 500


def test_the_end_of_training_is_never_printed_as_a_score(tmp_path):
    measures = scores.measures(groups.groups([made_up(tmp_path, "env=cartpole")]), None)
    printed = score_tables.files(measures)["summary.tex"].decode().splitlines()
    text = "\n".join(line for line in printed if not line.startswith("%"))
    assert "mean training return" in text
    assert "end of training, not a score" in text


def with_metrics(root, seed, text, *overrides):
    run = evaluated(root, seed, *overrides, returns=[0])
    run.folder.metrics.write_text(text)
    return run


def test_an_evaluation_curve_has_a_gap_where_a_seed_has_no_score(tmp_path):
    head = "step,eval_return,eval_failed_episodes\n"
    runs = [
        with_metrics(tmp_path, 0, f"{head}10,1,\n50,2,\n100,3,\n"),
        with_metrics(tmp_path, 1, f"{head}10,3,\n50,,2\n100,5,\n"),
    ]
    (group,) = groups.groups(runs)
    np.testing.assert_equal(curves.of_group(group)["eval_return"].mean, [2, np.nan, 4])


def test_an_old_runs_evaluations_are_one_curve_and_its_new_ones_another(tmp_path):
    run = with_metrics(tmp_path, 0, "step,eval_return,eval_score\n50,12,\n100,,311\n", "env.score=null")
    found = curves.of_group(groups.groups([run])[0])
    np.testing.assert_equal(found[curves.OLD_EVALUATIONS].mean, [12, np.nan])
    np.testing.assert_equal(found["eval_return"].mean, [np.nan, 311])


def test_a_job_that_never_became_a_run_is_counted_as_left_out(trained, tmp_path):
    sweep = SweepFolder(tmp_path / "sweep")
    sweep.path.mkdir()
    allotment = {"memory_bytes": 1, "cpus": 1, "reserve_bytes": 0, "worker_bytes": 0, "slots": 1}
    known = {"kind": "multirun", "state": "failed", "command": [], "created": "", "settings": {}}
    sweep.record.write_text(json.dumps(sweeps.SweepRecord(**known, allotment=allotment).model_dump()))
    jobs = [[f"agent={agent}", f"seed={seed}"] for agent in ("dqn", "ppo") for seed in (0, 1)]
    entries = [sweeps.Entry(number=number, overrides=each) for number, each in enumerate(jobs)]
    sweeps.enter(sweep, [entries[0], *(each.judged("failed", "The probe failed.") for each in entries[1:])])
    shutil.copytree(trained, sweep.job(0).path, ignore=shutil.ignore_patterns("evals"))
    with (api.report(sweep.path).parent / "summary.csv").open() as file:
        rows = [(row["agent"], row["seeds"], row["left_out"]) for row in csv.DictReader(file)]
    assert rows == [("dqn", "1", "1"), ("ppo", "0", "2")]
