import os
import shutil
import subprocess
import sys

import pytest

import own_slurm
from bootstrap import ROOT
from tests.conftest import unavailable


@pytest.fixture
def slurm(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, own_slurm.PROGRAMS)):
        unavailable(
            "A Slurm of the test's own needs Linux, root, and slurmctld, slurmd, slurm-client and munge."
        )
    with own_slurm.started(tmp_path_factory.mktemp("slurm"), cpus=2, memory_mib=8000) as started:
        yield started


@pytest.fixture
def login(slurm, tmp_path):
    """Types a command of the harness on the login node."""

    def type_in(*arguments, code=0):
        command = [*slurm.prefix, f"PYTHONPATH={ROOT}", sys.executable, "-m", "harness", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return type_in
