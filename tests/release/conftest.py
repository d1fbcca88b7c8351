import shutil

import pytest

from bootstrap import ROOT


@pytest.fixture
def release(tmp_path):
    """Commit 4096509: its `source`, and `runs` that it wrote. scripts/pin_release.py made the archive."""
    shutil.unpack_archive(ROOT / "tests/data/release-1.tar.xz", tmp_path / "release", filter="data")
    # Today's locks, so that its image shares the large layer with today's.
    recipe = shutil.copytree(ROOT / "docker", tmp_path / "release/source/docker") / "Dockerfile"
    stages, copying, _ = recipe.read_text().partition("COPY harness /opt/app/harness\n")
    recipe.write_text(f"{stages}{copying}RUN /opt/venv/bin/python -m compileall -q /opt/app/harness\n")
    return tmp_path / "release"
