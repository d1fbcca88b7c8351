import pytest

from harness import api
from tests.support import CARTPOLE

SNAPSHOTS = ["runtime=local", *CARTPOLE, "checkpoint.snapshot_every_steps=250"]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run with checkpoints at 200, 400 and 600, and snapshots at 250 and 500. Tests change only copies."""
    return api.train([*SNAPSHOTS, f"run.root={tmp_path_factory.mktemp('runs')}", "run.name=first"]).path
