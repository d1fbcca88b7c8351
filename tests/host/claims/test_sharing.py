"""Several users on one machine of 4 GiB."""

import json
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from filelock import FileLock

from harness.config.compose import compose
from harness.errors import Refused
from harness.host import diagnosis
from harness.host.claims import claims, gpus, ledger
from harness.host.claims.claims import Demand
from harness.util.units import GIB
from tests.users import ALICE, BOB, CAROL

MACHINE = SimpleNamespace(free_bytes=lambda: 64 * GIB)


@pytest.fixture(autouse=True)
def folder(public, monkeypatch):
    monkeypatch.setattr(claims, "RETRY_S", 0)
    return public / "claims"


def run(name, gibibytes, *, waits=False, **options):
    """Pauses at each try that fails, with the reason, and again when it holds its claim."""

    def hold(tell):
        wait = partial(tell, pause=True) if waits else None
        with claims.hold(Demand(name, int(gibibytes * GIB), **options), MACHINE, wait) as claim:
            tell("holds", pause=True)
            claim.resize(GIB)
        return "ended"

    return hold


def free():
    return lambda _: claims.room(MACHINE).free_bytes / GIB


@pytest.fixture
def start(as_user):
    def begin(uid, *arguments, **options):
        process = as_user(uid, run(*arguments, **options))
        process.said = process.hear()
        return process

    return begin


@contextmanager
def live_entry(folder, content, name="claim-odd"):
    claims.room(MACHINE)
    with FileLock(folder / f"{name}.lock"):
        (folder / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))
        yield


def test_a_user_cannot_remove_anothers_claim(as_user, start, folder):
    assert start(ALICE, "a", 1).said == "holds"
    assert start(BOB, "b", 2).said == "holds"
    files = list(folder.iterdir())
    outcomes = [as_user(CAROL, lambda _, path=path: path.unlink()).hear() for path in files]
    assert [str(outcome)[:15] for outcome in outcomes] == ["PermissionError"] * 5
    assert as_user(CAROL, free()).hear() == 1


def test_a_dead_claim_or_waiter_that_cannot_be_removed_counts_for_nothing(as_user, start, folder):
    start(ALICE, "makes the folder", 1).go_on()
    for process in (start(BOB, "holder", 3), start(BOB, "waiter", 4, waits=True)):
        process.kill()
    assert as_user(CAROL, free()).hear() == 4
    assert len(list(folder.iterdir())) == 5
    assert as_user(BOB, free()).hear() == 4
    assert [path.name for path in folder.iterdir()] == ["ledger.lock"]


def test_the_ledger_works_in_a_sticky_folder_that_root_made(start, folder):
    folder.mkdir()
    folder.chmod(0o1777)
    assert start(ALICE, "a", 1).said == "holds"
    assert start(BOB, "b", 1).said == "holds"


def test_every_users_claims_are_counted_and_named(as_user, start):
    holders = [start(ALICE, "a", 0.5), start(BOB, "b", 1), start(CAROL, "c", 2)]
    waiter = start(BOB, "waiter", 1, waits=True)
    assert as_user(CAROL, free()).hear() == 0  # What is left is set aside for the waiter.
    assert "3.50 GiB: a, b, c." in waiter.said
    for holder in holders:
        assert holder.go_on() == "ended"
    assert waiter.go_on() == "holds"


def test_a_folder_that_is_not_sticky_is_used_and_the_doctor_warns(as_user, start, folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert start(ALICE, "a", 1).said == "holds"
    config = compose([]).but(budget={"memory": GIB})
    check = as_user(BOB, lambda _: diagnosis._memory(MACHINE, config)).hear()
    assert check.verdict == "warning"
    assert "not sticky" in check.finding
    assert "chmod +t" in check.remedy


@pytest.mark.parametrize(
    "content",
    ["", "[1]", "[" * 9999, {"version": 9, "bytes": 1}, {"memory_bytes": "1"}, {"memory_bytes": -1}],
    ids=["empty", "a list", "deep", "other keys", "text", "negative"],
)
def test_a_live_claim_of_unknown_size_holds_everything_and_is_named(folder, content):
    with (
        live_entry(folder, content),
        pytest.raises(Refused, match=r"cannot read .*claim-odd.json' of user \d"),
    ):
        claims.hold(Demand("ours", GIB), MACHINE).__enter__()
    assert claims.room(MACHINE).free_bytes == 4 * GIB


@pytest.mark.parametrize("rest", [{}, {"version": 3, "used_bytes": GIB, "gpus": ["half of a"], "more": 1}])
def test_of_a_newer_or_damaged_claim_only_the_size_is_trusted(folder, monkeypatch, rest):
    monkeypatch.setattr(gpus, "find", lambda: [gpus.Gpu("a", "", 0)])
    with live_entry(folder, {"name": "next\x1b\ud800", "memory_bytes": GIB} | rest):
        now = claims.room(SimpleNamespace(free_bytes=lambda: 3 * GIB))
    assert now.free_bytes == 2 * GIB
    assert now.free_gpus(["a"]) == []
    assert now.others == " Other runs hold 1.00 GiB: next (a newer or damaged claim)."


def test_odd_files_are_no_claims_and_no_link_is_followed(as_user, start, folder, public):
    start(ALICE, "a", 1)
    target = public / "target"
    target.write_text("kept")
    makers = [os.mkfifo, os.mkdir, lambda path: path.symlink_to(target), lambda path: path.symlink_to("none")]
    for number, make in enumerate(makers):
        for name in (f"claim-{number}.json", f"wait-{number}.json", f"claim-{number}x.lock"):
            make(folder / name)
        (folder / f"claim-{number}x.json").touch()
    for name in ("claim-.json", "claim-*.json"):
        (folder / name).touch()
    with live_entry(folder, {"version": 9}, "wait-odd"):
        assert [as_user(uid, free()).hear() for uid in (BOB, 0, BOB)] == [3, 3, 3]
    assert target.read_text() == "kept"
    assert not (folder / "none").exists()


def test_a_link_in_place_of_the_ledgers_lock_is_refused_with_a_remedy(folder, public):
    folder.mkdir()
    (folder / "ledger.lock").symlink_to(public / "target")
    with pytest.raises(Refused, match="Set HARNESS_CLAIMS"):
        claims.room(MACHINE)
    assert not (public / "target").exists()


def test_waiters_are_served_in_order_of_arrival_whoever_asks_first(start):
    holder = start(ALICE, "holder", 2)
    large = start(BOB, "large", 4, waits=True)
    jobs = [start(CAROL, f"job{number}", 2, waits=True) for number in range(6)]
    assert jobs[0].said.endswith("Runs that came first wait in line for 4.00 GiB: large.")
    assert holder.go_on() == "ended"
    assert "holds" not in [job.go_on() for job in jobs]
    assert large.go_on() == "holds"
    assert large.go_on() == "ended"
    assert [job.go_on() == "holds" for job in reversed(jobs)] == [False] * 4 + [True] * 2


def test_a_run_that_does_not_wait_takes_nothing_from_the_line_and_is_told_why(start):
    start(ALICE, "holder", 2)
    start(BOB, "large", 3, waits=True)
    assert start(CAROL, "small", 1).said == (
        "Refused: small needs 1.00 GiB, and 0 B is free. Other runs hold 2.00 GiB: holder. "
        "Runs that came first wait in line for 3.00 GiB: large. "
        "Wait for room, or ask for less. With -m, a run waits by itself."
    )


def test_a_suspended_waiter_is_passed_and_keeps_its_place(as_user, start, folder):
    holder = start(ALICE, "holder", 2)
    large = start(BOB, "large", 4, waits=True)
    (ticket,) = folder.glob("wait-*.json")
    then = ticket.stat().st_mtime - ledger.ASLEEP_S
    os.utime(ticket, (then, then))
    assert as_user(CAROL, free()).hear() == 2
    later = start(CAROL, "later", 4, waits=True)
    assert large.go_on() != "holds"
    assert holder.go_on() == "ended"
    assert later.go_on() != "holds"
    assert large.go_on() == "holds"


def test_a_demand_above_the_machines_limit_does_not_wait(start):
    assert "all runs on this machine together may hold 4.00 GiB" in start(ALICE, "huge", 5, waits=True).said


def test_a_sweeps_jobs_pass_a_waiter_that_needs_the_sweep_to_end(start):
    sweep = start(ALICE, "sweep", 1, waits=True, is_reserve=True)
    second = start(BOB, "second", 1, waits=True, is_reserve=True, headroom_bytes=3 * GIB)
    assert "second" in start(CAROL, "third", 1, waits=True, is_reserve=True).said
    job = start(ALICE, "job", 2, waits=True)
    assert job.said == "holds"
    assert job.go_on() == "ended"
    assert sweep.go_on() == "ended"
    assert second.go_on() == "holds"


@pytest.mark.parametrize("waits", [False, True], ids=["eval", "probe"])
def test_a_holder_that_needs_a_second_claim_passes_those_that_wait_for_its_first(as_user, start, waits):
    def nested(tell):
        with claims.hold(Demand("outer", GIB), MACHINE):
            tell("holds", pause=True)
            return claims.room(MACHINE).free_bytes, run("inner", 1, waits=waits)(lambda *_, **__: None)

    holder = as_user(ALICE, nested)
    holder.hear()
    large = start(BOB, "large", 4, waits=True)
    assert holder.go_on() == (3 * GIB, "ended")
    assert large.go_on() == "holds"
