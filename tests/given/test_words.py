"""What is said of offline runs and of exports."""

import csv

import pytest
from rich.console import Console

from harness import api
from harness.api.training import Result
from harness.cli import reports, tables
from harness.config.compose import compose, compose_for_sweep
from harness.errors import Refused
from harness.host.results.datasets import Dataset
from harness.host.sweep import new_search
from harness.storage import job_status
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.record import Provenance, Record
from harness.storage.sweeps import Entry

OFFLINE = ["env=pendulum", "agent=td3", "train.offline=true", "replay.start_from=a"]


def offline_run(folder):
    provenance = Provenance(command=[], created="", inputs_sha256={})
    plan = {
        "footprint": {"heap_bytes_each": 0},
        "replay_capacity": 9,
        "memory_bytes": 9,
        "predicted_peak_bytes": 0,
    }
    plan |= {"runtime": "local", "enforced": False, "warnings": []}
    record = Record(
        provenance=provenance, config=compose(OFFLINE).plain(), state="done", steps=300, plan=plan
    )
    folder.path.mkdir(exist_ok=True)
    folder.make_subfolders()
    record.write(folder)
    return record


@pytest.mark.parametrize(("column", "cut"), [("eval_return", ""), ("eval_return_cut_at_9", "cut at 9 steps")])
def test_an_offline_run_shows_its_latest_evaluation(tmp_path, column, cut):
    folder = RunFolder(tmp_path)
    record = offline_run(folder)
    folder.metrics.write_text(f"step,return,{column}\n100,,-5\n200,,-12.5\n300,,\n")

    ending = reports.ending(Result(tmp_path, "done", None, 0, record))
    assert "Done: 300 steps, return -12.5 (evaluation at step 200" in ending
    assert cut in ending
    console = Console(record=True, width=200)
    console.print(tables.status(api.status(tmp_path)))
    shown = console.export_text()
    assert "-12.5 (evaluation" in shown
    assert cut in shown


@pytest.mark.parametrize(("has_given_data", "words"), [(True, "envs shared"), (False, "no longer had")])
def test_an_export_says_why_an_episode_lacks_its_reset(tmp_path, has_given_data, words):
    dataset = Dataset(tmp_path, 9, 9, 3, headless_episodes=1, changed_by=[], has_given_data=has_given_data)
    assert words in str(dataset)


def test_a_sweeps_tables_and_the_report_show_an_offline_runs_small_return(tmp_path):
    sweep = SweepFolder(tmp_path)
    offline_run(sweep.job(0))
    sweep.job(0).metrics.write_text("step,return,eval_return\n200,,-0.0312\n300,,\n")
    shown = "-0.0312 (evaluation at step 200)"

    jobs = [job_status.of_job(sweep, Entry(number=0, overrides=[]))]
    console = Console(record=True, width=200)
    console.print(tables.jobs(jobs))
    assert shown in console.export_text()
    job_status.write_table(sweep, jobs)
    (row,) = csv.DictReader(sweep.table.read_text().splitlines())
    assert row["return"] == "-0.0312"

    page = api.report(sweep.job(0).path).read_text()
    assert shown in page
    assert "Last evaluation in offline training" in page


@pytest.mark.parametrize("setting", ["search.metric=return", "eval.every_steps=0"])
def test_an_offline_search_is_never_by_training_returns(setting):
    base, settings = compose_for_sweep([*OFFLINE, setting])
    with pytest.raises(Refused, match=r"Set search\.metric=eval_return"):
        new_search.resolved(settings, base, {}, print)
