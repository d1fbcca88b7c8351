"""What a Slurm job runs, with no Slurm around it."""

import subprocess
import sys

from bootstrap import ROOT
from harness import api
from harness.storage import record
from harness.storage.folder import RunFolder
from tests.support import CARTPOLE


def test_a_job_that_was_queued_under_the_former_module_name_goes_on_with_its_run(tmp_path):
    endless = [*CARTPOLE, "runtime=local", "budget=small", "eval.every_steps=0", "train.steps=100000000"]
    first = api.train([*endless, "train.time_limit=1s", f"run.root={tmp_path}"])
    command = [sys.executable, "-m", "harness.batch", str(first.path)]
    job = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "It is stopped" in job.stdout
    assert record.read(RunFolder(first.path)).starts == first.record.starts + 1
