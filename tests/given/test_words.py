"""What is said of offline runs and of exports."""

import pytest
from rich.console import Console

from harness import api
from harness.api.training import Result
from harness.cli import reports, tables
from harness.config.compose import compose
from harness.host.results.datasets import Dataset
from harness.storage.folder import RunFolder
from harness.storage.record import Provenance, Record


@pytest.mark.parametrize(("column", "cut"), [("eval_return", ""), ("eval_return_cut_at_9", "cut at 9 steps")])
def test_an_offline_run_shows_its_latest_evaluation(tmp_path, column, cut):
    config = compose(["env=pendulum", "agent=td3", "train.offline=true", "replay.start_from=a"])
    provenance = Provenance(command=[], created="", inputs_sha256={})
    known = {"state": "done", "steps": 300, "plan": {"footprint": {}}}
    record = Record(provenance=provenance, config=config.plain(), **known)
    folder = RunFolder(tmp_path)
    folder.make_subfolders()
    record.write(folder)
    folder.metrics.write_text(f"step,return,{column}\n100,,-5\n200,,-12.5\n300,,\n")

    ending = reports.ending(Result(tmp_path, "done", None, 0, record))
    assert "Done: 300 steps, evaluation's return -12.5 " in ending
    assert "at step 200" in ending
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
