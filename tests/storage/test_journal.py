from driver import fill
from harness.storage import record
from harness.storage.folder import RunFolder
from harness.storage.journal import Journal, read_events
from harness.storage.record import Provenance, Record


def open_journal(path):
    folder = RunFolder(path)
    folder.make_subfolders()
    provenance = Provenance(command=["x" * 9000], created="", inputs_sha256={})
    journal = Journal(folder, Record(plan={}, provenance=provenance, config={}))
    journal.save()
    return folder, journal


def test_the_last_state_is_written_on_a_disk_that_another_program_keeps_full(mount_disk):
    disk = mount_disk(2**24)
    folder, journal = open_journal(disk)
    for _ in range(3):
        fill(disk / "ballast")
        journal.save()
    journal.record.state = "stopped"
    journal.event("stopped", 5)
    fill(disk / "ballast")
    journal.close()
    assert "No space left" in str(journal.failure)
    assert record.parse(folder.record).state == "stopped"
    assert [event["kind"] for event in read_events(folder)] == ["stopped"]


def test_a_line_that_a_kill_cut_short_is_dropped(tmp_path):
    folder, journal = open_journal(tmp_path)
    folder.events.write_bytes(b'{"kind": "start"}\n{"kind": "chec')
    journal.event("resume", 0)
    assert [event["kind"] for event in read_events(folder)] == ["start", "resume"]
