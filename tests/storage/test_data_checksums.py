import os
import shutil

import pytest

from harness.storage import data_checksums
from harness.storage.data_checksums import of_folder
from harness.util.units import GIB, MIB


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data/maps").mkdir(parents=True)
    (tmp_path / "data/maps/a").write_bytes(bytes(3 * MIB))
    return tmp_path / "data"


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, pieces = [], data_checksums._pieces

    def counted(*arguments):
        for piece in pieces(*arguments):
            sizes.append(len(piece))
            yield piece

    monkeypatch.setattr(data_checksums, "_pieces", counted)
    return sizes


def edit(path, offset):
    """Changes one byte, and sets the file's date back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: edit(data / "maps/a", MIB + 12345),
        lambda data: (data / "maps/a").rename(data / "maps/b"),
        lambda data: (data / "maps/a").unlink(),
        lambda data: (data / "new").touch(),
    ],
)
def test_any_change_moves_the_checksum(data, change):
    before = of_folder(data)
    change(data)
    assert of_folder(data) != before


def test_a_copy_with_other_dates_bytecode_and_runs_has_the_same_checksum(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    os.utime(copy / "maps/a", (1, 1))
    for name in ("__pycache__/a.pyc", "runs/first/run.json", "runs/first/spare/trail"):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).touch()
    (copy / "maps/loop").symlink_to(copy)
    assert of_folder(copy) == of_folder(data)


def test_a_terabyte_is_sampled_and_its_date_counts(data, bytes_read):
    with (data / "huge").open("wb") as file:
        file.truncate(1024 * GIB)
    before = of_folder(data)
    assert sum(bytes_read) == 4 * MIB
    os.utime(data / "huge", (1, 1))
    dated = of_folder(data)
    (words,) = data_checksums.describe(data_checksums.changes(["data"], [before], [dated]))
    assert "may have changed" in words
    edit(data / "huge", 1024 * GIB - 1)
    assert of_folder(data).content != dated.content
    (data / "huge").unlink()


def test_untouched_data_is_read_once(data, bytes_read, monkeypatch):
    monkeypatch.setattr(data_checksums, "SETTLED_NS", 0)
    assert of_folder(data) == of_folder(data)
    assert sum(bytes_read) == 3 * MIB
