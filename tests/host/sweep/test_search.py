import signal

import pytest

from driver import Sweep
from harness import api
from tests.support import ENVS, QUICK

# The metric is the very setting that is searched, so each score is known. Later ones are worse here.
SEARCH = ["search", "env=gym", f"env.code={ENVS}", "env.id=shapes:Slow", *QUICK, "agent.learning_starts=20"]
SEARCH += ["search.space={agent.epsilon: {low: 0.0, high: 1.0}}", "search.metric=epsilon", "search.mode=min"]
SEARCH += ["search.seed=1", "search.grace_steps=100", "train.steps=1200"]
SEARCH += ["runtime=docker", "budget.memory=768MiB", "sweep.cpus=1"]


@pytest.mark.docker
@pytest.mark.slow
def test_a_search_prunes_is_resumed_and_ends_with_a_config_that_trains(new_run, tmp_path):
    search = new_run(*SEARCH, "search.trials=3", kind=Sweep).start()
    assert search.until(lambda: search.job_run(1).events("start")), search.output
    search.supervisor.send_signal(signal.SIGINT)
    assert search.wait() == 130, search.output
    assert search.containers() == [], search.output
    before = [row["overrides"] for row in search.table]

    assert search.resume().wait() == 0, search.output
    assert search.containers() == [], search.output
    table = search.table
    assert [row["overrides"] for row in table][: len(before)] == before
    epsilons = [float(row["overrides"].partition("=")[2]) for row in table]
    assert [float(row["score"]) for row in table] == pytest.approx(epsilons)
    pruned = [row for row in table if row["state"] == "pruned"]
    assert len(table) == 3, search.output
    assert table[0]["restarts"] == "0", search.output
    assert len(pruned) > 0, search.output
    assert all(int(row["steps"]) < 1200 for row in pruned)

    best = search.job_run(epsilons.index(min(epsilons)))
    again = api.train([f"run.root={tmp_path}"], config_file=search.path / "best.yaml")
    assert again.record.weights_sha256 == best.record["weights_sha256"]
    assert again.record.config["agent"] == best.record["config"]["agent"]
    assert search.record["state"] == "done"
