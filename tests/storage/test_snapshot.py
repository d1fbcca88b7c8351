import io
import os
import subprocess
import zipfile

import pytest

from harness.errors import Refused
from harness.storage.archive import code_archive


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_a_snapshot_leaves_out_virtual_environments_ignored_files_and_runs(tmp_path):
    code = tmp_path / "code"
    write(tmp_path, ".git/HEAD")
    write(code, "env.py", "maps/keep.log", "maps/big.bin", "a.log", "secret.key", "__pycache__/env.pyc")
    write(code, "py/pyvenv.cfg", "conda/conda-meta/x", "runs/out.txt", "old/r/run.json", "old/r/spare/x")
    (tmp_path / ".gitignore").write_text("*.key\n")
    (code / ".gitignore").write_text("*.log\n", "utf-8-sig", newline="\r\n")
    (code / "maps/.gitignore").write_text("!keep.log\n*.bin\n")
    (code / "loop").symlink_to(code)
    os.mkfifo(code / "pipe")
    names = zipfile.ZipFile(io.BytesIO(code_archive.take(code, {code / "runs"}))).namelist()
    assert names == [".gitignore", "env.py", "maps/.gitignore", "maps/keep.log"]


def test_the_same_files_give_the_same_bytes(tmp_path):
    write(tmp_path, "env.py")
    first = code_archive.take(tmp_path, set())
    os.utime(tmp_path / "env.py", (1, 1))
    assert code_archive.take(tmp_path, set()) == first


def test_too_much_code_is_refused_with_its_largest_file(tmp_path):
    write(tmp_path, "env.py", "video.mp4")
    os.truncate(tmp_path / "video.mp4", 2**30)
    with pytest.raises(Refused, match=r"limit of 100 MiB.*video\.mp4, at 1\.00 GiB"):
        code_archive.take(tmp_path, set())
    (tmp_path / "video.mp4").unlink()


def test_an_ignored_file_is_taken_if_git_tracks_it_and_else_named_in_a_failure(tmp_path):
    write(tmp_path, "maps/tracked.npy", "maps/loose.npy", "lib/deep/mine.py")
    (tmp_path / ".gitignore").write_text("maps/\n")
    for command in (["init", "-q"], ["add", "-f", "maps/tracked.npy"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    archive = code_archive.take(tmp_path, set())
    assert zipfile.ZipFile(io.BytesIO(archive)).namelist() == [
        ".gitignore",
        "lib/deep/mine.py",
        "maps/tracked.npy",
    ]
    for failure, words in {
        "No such file or directory: '/tmp/x/code/maps/loose.npy'": "maps/loose.npy is in env.code, but",
        "FileNotFoundError: maps/loose.npy not found.": "git add -f",
        "No module named 'mine'": f"set env.code={tmp_path}/lib/deep.",
    }.items():
        assert words in code_archive.advice(tmp_path, archive, failure)
    assert not code_archive.advice(tmp_path, archive, "No such file or directory: 'maps/typo.npy'")
