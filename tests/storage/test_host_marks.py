"""Storage whose locks hold only on one machine."""

import socket

import pytest

from harness.errors import Refused
from harness.storage import host_marks, locks
from harness.storage.folder import RunFolder
from harness.util import filesystems


def test_a_second_machine_is_kept_out_until_the_first_has_left(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystems, "_mount", lambda path: ("nfs", "rw,nolock"))
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    folder = RunFolder(tmp_path)
    with locks.own(folder):
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        with pytest.raises(Refused, match="was opened on first"), host_marks.held(folder):
            pass
    with locks.own(folder):
        assert folder.owner_lock.with_suffix(".host").read_text() == "second"


def test_the_mark_that_a_kill_left_does_not_stop_the_same_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystems, "_mount", lambda path: ("nfs", "rw,nolock"))
    folder = RunFolder(tmp_path)
    folder.spare.mkdir()
    mark = folder.owner_lock.with_suffix(".host")
    mark.write_text(socket.gethostname())
    with locks.own(folder):
        pass
    assert not mark.exists()
