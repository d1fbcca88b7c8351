import shutil

import pytest

from tests.inprocess import Trainer
from tests.support import CARTPOLE


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    return Trainer(tmp_path_factory.mktemp("finished"), *CARTPOLE).train()


@pytest.fixture
def copy(finished, tmp_path):
    """Returns a copy of the finished run, less its last checkpoint."""
    shutil.copytree(finished.folder.path, tmp_path / "copy", ignore=shutil.ignore_patterns("600"))
    return tmp_path / "copy"
