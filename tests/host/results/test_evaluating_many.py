import csv
import json
import shutil

import pytest

from harness import api
from harness.host.results import evaluating
from harness.storage import record
from harness.storage.folder import RunFolder
from tests.support import harness


@pytest.fixture
def root(trained, tmp_path):
    """Three copies of a run that is done, and one that is stopped."""
    for number in range(4):
        folder = RunFolder(shutil.copytree(trained, tmp_path / "root" / str(number)))
        run = record.read(folder)
        run.state = "stopped" if number == 3 else "done"
        folder.record.write_bytes(run.dump())
    return tmp_path / "root"


def test_a_root_is_evaluated_within_the_budget_and_only_once(root, monkeypatch):
    live = []
    at_once = []
    real = evaluating.evaluate

    def counted(*arguments):
        live.append(None)
        at_once.append(len(live))
        try:
            return real(*arguments)
        finally:
            live.pop()

    monkeypatch.setattr(evaluating, "evaluate", counted)
    found = api.evaluate_all(root, ["budget.memory=1GiB", "sweep.memory=1900MiB"], episodes=2)
    assert at_once == [1, 1, 1]
    assert found.exit_code == 0
    assert [each.name for each in found.runs if each.is_unfinished] == ["3"]
    assert api.evaluate_all(root, episodes=2) == found
    assert len(at_once) == 3
    printed = json.loads(harness("eval", root, "--episodes=2", "--json").stdout)
    returns = found.runs[0].evaluation.returns
    assert printed[0]["evaluation"]["returns"] == returns
    with (api.report(root, output=root.parent / "report").parent / "summary.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert row["measure"] == "final policy"
    assert float(row["mean"]) == sum(returns) / 2


def test_a_run_that_is_over_the_budget_is_named_with_a_remedy(root):
    found = api.evaluate_all(root, ["sweep.memory=1GiB"])
    assert found.exit_code == 1
    assert "Set sweep.memory=4GiB" in found.runs[0].problem
