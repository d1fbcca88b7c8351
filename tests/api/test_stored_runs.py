"""Commands on a stored run of each format version. tests/data holds one, which is never written again."""

import fcntl
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import archives
from driver import Run
from harness import api
from harness.errors import HarnessError
from harness.host.runs.verify import verify
from harness.host.supervise.progress import Silent
from harness.storage.folder import RunFolder
from tests.support import flip, harness

ARCHIVES = sorted((Path(__file__).parent.parent / "data").glob("format-*.tar.xz"))


@pytest.fixture
def stored(tmp_path, request):
    archives.unpack(getattr(request, "param", ARCHIVES[0]), tmp_path)
    run = Run(tmp_path / "stored")
    yield run
    run.end()


@pytest.mark.parametrize("stored", ARCHIVES, indirect=True, ids=lambda path: path.name)
def test_a_stored_run_opens_whole_and_goes_on(stored):
    weights, episodes, _ = stored.result
    assert json.loads(harness("verify", stored.path, "--json").stdout)["good_checkpoints"] == [100, 150]
    assert "already done" in harness("resume", stored.path).stdout
    assert stored.resume("train.steps=250").wait() == 0, stored.output
    assert stored.events("resume")[-1]["step"] == 150
    assert stored.events("corrupt", "inexact") == []
    assert stored.record["steps"] == 250
    assert stored.result[0] != weights
    assert stored.result[1].startswith(episodes)


def test_verify_finds_a_flipped_bit_in_any_file_that_the_run_depends_on(stored):
    loose = {"events.jsonl", "run.log", "run.json", "run.copy", "config.yaml", "reserve"}
    paths = [
        path
        for path in stored.path.rglob("*")
        if path.is_file() and path.name not in loose and path.stat().st_size
    ]
    assert len(paths) >= 16
    for path in paths:
        flip(path)
        named = path.parent.name if path.name == "SHA256SUMS" else path.name
        assert named in " ".join(verify(RunFolder(stored.path)).problems)
        flip(path)
    flip(stored.path / "run.json", 0)
    done = harness("verify", stored.path)
    assert done.returncode == 1
    assert "run.json is damaged" in done.stdout
    assert json.loads(harness("status", stored.path, "--json").stdout)["state"] == "done"


@pytest.mark.parametrize(
    ("override", "message"),
    [("agent.lr=0.5", "changes agent.lr from"), ("train.steps=10", "is behind the run")],
)
def test_a_resume_that_would_be_another_run_is_refused(stored, override, message):
    done = harness("resume", stored.path, override)
    assert done.returncode == 2
    assert message in done.stderr


def test_an_edited_config_is_refused_by_name(stored):
    (stored.path / "config.yaml").write_text(
        (stored.path / "config.yaml").read_text().replace("seed: 0", "seed: 7")
    )
    assert "changes seed from 0 to 7" in harness("resume", stored.path, "train.steps=250").stderr


def test_a_format_1_run_goes_on_without_damaged_replay_and_a_fresh_start_keeps_its_weights(stored):
    for path in (stored.path / "replay").glob("frames*"):
        path.write_bytes(b"")
    assert stored.resume("train.steps=200").wait() == 0, stored.output
    assert stored.events("resume")[-1]["step"] == 150
    assert "transitions" in stored.record["inexact_reasons"][0]
    assert stored.resume("--from-start").wait() == 0, stored.output
    assert stored.record["steps"] == 200
    assert stored.record["exact"]
    assert verify(RunFolder(stored.path)).ok
    assert (stored.path / "spare/old1/200/state.safetensors").is_file()
    done = harness("reproduce", stored.path)
    assert done.returncode == 0
    assert "The runs match" in done.stdout


@pytest.mark.parametrize("stored", ARCHIVES[1:], indirect=True, ids=lambda path: path.name)
def test_verify_repairs_on_request_and_only_then(stored):
    whole = {path: path.read_bytes() for path in stored.path.glob("replay/*")}
    flipped = min(stored.path.glob("replay/frames*"))
    flip(flipped)
    min(stored.path.glob("replay/steps*-p.bin")).unlink()
    (stored.path / "episodes.csv").write_text("saved over")
    for _ in range(2):
        found = json.loads(harness("verify", stored.path, "--json").stdout)
        assert len(found["problems"]) == 3
        assert found["good_checkpoints"] == [100, 150]
        assert found["repairable"] == found["problems"]
    done = harness("verify", stored.path, "--repair")
    assert done.returncode == 0
    assert f"Repaired: replay/{flipped.name}" in done.stdout
    assert {path: path.read_bytes() for path in whole} == whole
    assert harness("verify", stored.path).returncode == 0


@pytest.mark.parametrize("stored", ARCHIVES[1:], indirect=True, ids=lambda path: path.name)
def test_without_its_replay_a_run_is_evaluated_and_goes_on_once_that_is_given_up(stored):
    shutil.rmtree(stored.path / "replay")
    assert stored.resume("train.steps=200").wait() == 1
    assert "verify --repair" in stored.output
    assert "--from-start" not in stored.output
    assert "policy of step 150" in harness("eval", stored.path, "eval.episodes=1", "eval.max_steps=5").stdout
    assert "given up" in harness("verify", stored.path, "--repair").stdout
    assert stored.resume().wait() == 0, stored.output
    assert stored.events("resume")[-1]["step"] == 150
    assert not stored.record["exact"]
    assert verify(RunFolder(stored.path)).good_checkpoints[-1] == 200


def test_reproduce_names_the_first_step_that_differs_and_what_changed(stored):
    record = stored.record
    record["provenance"]["setting"]["package torch"] = "0.1"
    (stored.path / "run.json").write_text(json.dumps(record))
    header, first, *rest = (stored.path / "episodes.csv").read_text().splitlines(keepends=True)
    step, _, length = first.split(",")
    (stored.path / "episodes.csv").write_text("".join([header, f"{step},-1,{length}", *rest]))
    done = harness("reproduce", stored.path)
    assert done.returncode == 1
    assert f"first at step {step}, in episodes.csv" in done.stdout
    assert "package torch from 0.1 to" in done.stdout


def test_a_read_only_run_is_said_to_have_ended_or_to_be_out_of_reach(stored, mount_disk):
    disk = mount_disk(2**25)
    folder = RunFolder(shutil.copytree(stored.path, disk / "run"))
    folder.owner_lock.touch()
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    assert api.stop(folder.path) is False
    with folder.owner_lock.open() as owner, pytest.raises(HarnessError, match=r"Cannot write .*: Read-only"):
        fcntl.flock(owner, fcntl.LOCK_EX)
        api.stop(folder.path)


def test_an_interrupt_inside_a_watcher_leaves_the_run_stopped_with_the_way_on(stored):
    class Impatient(Silent):
        def show(self, progress):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        api.resume(stored.path, ["train.steps=100000"], watcher=Impatient())
    assert stored.record["state"] == "stopped"
    assert stored.record["message"].startswith("Go on with")


def test_a_missing_replay_file_is_called_missing(stored):
    path = next((stored.path / "replay").glob("steps*"))
    path.unlink()
    assert f"{path.name} is missing" in harness("verify", stored.path).stdout
