"""The TensorBoard scalars of a script without harness.job, in whole runs."""

import csv
import json
import textwrap

import pytest

from driver import Sweep
from harness import api

# It keeps torch out, and so starts at once.
WRITER = """
import os, pathlib, sys, time
sys.modules["torch"] = None
from tensorboardX import SummaryWriter
writer = SummaryWriter(f"logs/{time.time()}")
log = writer.add_scalar
"""
DIES_ONCE = """
second = pathlib.Path("died").exists()
for step in range(10, 310 if second else 510, 10):
    log("charts/episodic_return", step + 1000 * second, step + 3 * second)
    log("losses/value", second, step)
writer.close()
if not second:
    pathlib.Path("died").touch()
    os.kill(os.getpid(), 9)
while not pathlib.Path("go").exists():
    time.sleep(0.1)
"""
PEAKS_AT_3 = """
distance = abs(float(sys.argv[1].partition("=")[2]) - 3)
best = pathlib.Path(os.environ["BEST"])
for step in range(1, 101):
    log("charts/episodic_return", step - 10 * distance, step)
    if step == 60 and best.exists() and distance > float(best.read_text()):  # Only pruning ends this trial.
        writer.close()
        time.sleep(200)
writer.close()
best.write_text(str(distance))
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        folder = tmp_path / "project"
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(WRITER + textwrap.dedent(source))
        return [
            "agent=script",
            "agent.path=train.py",
            f"env.code={folder}",
            "runtime=local",
            "budget.memory=512MiB",
        ]

    return write


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_a_live_script_that_began_anew_shows_only_its_second_start(new_run, script):
    run = new_run(*script(DIES_ONCE)).start()
    assert run.until(lambda: run.record.get("steps") == 303), run.output
    assert api.status(run.path)["state"] == "running"
    metrics = rows(run.path / "metrics.csv")
    assert [int(row["step"]) for row in metrics if row["return"]] == list(range(13, 313, 10))
    assert {row["losses/value"] for row in metrics} == {"", "1"}

    (run.path / "work/go").touch()
    assert run.wait() == 0, run.output
    assert run.record["recent_return"] == 1205
    assert run.record["provenance"]["rewinds"] == 1
    assert "303 steps, return 1,205.0" in run.output
    assert len(rows(run.path / "episodes.csv")) == 30


def test_logged_steps_are_no_progress_for_a_script_that_saves_nothing(new_run, script):
    source = "log('loss', 1, int(time.time() * 1000))\nwriter.close()\nsys.exit(1)"
    run = new_run(*script(source), "train.retries=1").start()
    assert run.wait() == 1
    assert len(run.events("crash")) == 2


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_a_search_finds_the_best_trial_by_its_scalars_and_prunes_others(new_run, script, tmp_path):
    settings = [f"env.variables.BEST={tmp_path}/best", "train.steps=100", "sweep.cpus=1", "sweep.memory=3GiB"]
    space = [
        "search.space={agent.settings.x: [0, 1, 2, 3, 7, 9]}",
        "search.trials=6",
        "search.reduction=1000",
    ]
    search = new_run("search", *script(PEAKS_AT_3), *settings, *space, kind=Sweep).start()
    assert search.wait() == 0, search.output
    jobs = {json.loads(row["agent.settings.x"]): row for row in search.table}
    assert f"The best trial is {jobs[3]['job']}, with return 90.5 over its last 20 episodes" in search.output
    assert "pruned" in {job["state"] for job in jobs.values()}
    assert "<h2>Learning</h2>" in api.report(search.path).read_text()
