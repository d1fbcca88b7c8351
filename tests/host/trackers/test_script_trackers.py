"""The scalars of a script without harness.job, as W&B gets them offline."""

import shutil

import pytest

from tests.host.trackers.test_trackers import offline_points

# Its first start waits until the test has seen its run in W&B. In the second, one writer lags.
SCRIPT = """
import pathlib, sys, time
sys.modules["torch"] = None
from tensorboardX import SummaryWriter
def log(folder, tag, value):
    with SummaryWriter(folder) as writer:
        for step in (1, 2, 3):
            writer.add_scalar(tag, value, step)
def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.1)
if not pathlib.Path("die").exists():
    log("first", "fast", 1)
    wait_for("die")
    sys.exit(1)
log("second", "fast", 2)
wait_for("go")
time.sleep(3)
log("late", "slow", 3)
"""


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_a_script_that_begins_anew_is_a_new_run_there_and_a_late_writer_arrives(new_run, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(SCRIPT)
    script = ["agent=script", "agent.path=train.py", f"env.code={tmp_path}/code"]
    run = new_run(*script, "runtime=local", "budget.memory=512MiB", "track.wandb=offline").start()

    def logs():
        return list(run.path.glob("wandb/offline-run-*"))

    assert run.until(lambda: logs() and run.record["steps"] == 3), run.output
    (first,) = logs()
    (run.path / "work/die").touch()
    assert run.until(lambda: len(logs()) == 2), run.output
    (run.path / "work/go").touch()
    assert run.wait() == 0, run.output
    shutil.rmtree(first)
    assert [value for _, value in offline_points(run, "fast")] == [2, 2, 2]
    assert [value for _, value in offline_points(run, "slow")] == [3, 3, 3]
    assert [value for _, value in offline_points(run, "step")][-3:] == [1, 2, 3]
