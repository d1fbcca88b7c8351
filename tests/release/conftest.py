import pytest

import archives
from bootstrap import ROOT


def unpacked(number, folder):
    """Returns a folder with a release's `source`, and the `runs` that scripts/pin_release.py had it write."""
    archives.unpack(ROOT / f"tests/data/release-{number}.tar.xz", folder)
    return folder


@pytest.fixture
def release_1(tmp_path):
    """Commit 4096509."""
    return unpacked(1, tmp_path / "release-1")


@pytest.fixture
def release_2(tmp_path):
    """Commit 3166009."""
    return unpacked(2, tmp_path / "release-2")
