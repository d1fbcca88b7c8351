"""Commands on a stored run of each format version. tests/data holds one, which is never written again."""

import json
import shutil
from pathlib import Path

import pytest

from driver import Run
from harness.runs.folder import RunFolder
from harness.runs.verify import verify
from tests.support import flip, harness

ARCHIVES = sorted((Path(__file__).parent.parent / "data").glob("format-*.tar.xz"))


@pytest.fixture
def stored(tmp_path, request):
    shutil.unpack_archive(getattr(request, "param", ARCHIVES[-1]), tmp_path, filter="data")
    run = Run(tmp_path / "stored")
    yield run
    run.end()


@pytest.mark.parametrize("stored", ARCHIVES, indirect=True, ids=lambda path: path.name)
def test_a_stored_run_opens_whole_and_goes_on(stored):
    weights, episodes, _ = stored.result
    assert json.loads(harness("verify", stored.path, "--json").stdout)["good_checkpoints"] == [100, 150]
    assert "already done" in harness("resume", stored.path).stdout
    assert stored.resume("train.steps=250").wait() == 0, stored.output
    assert (stored.events("resume")[-1]["step"], stored.events("corrupt", "inexact")) == (150, [])
    assert (stored.record["steps"], stored.result[0] != weights) == (250, True)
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
    assert (done.returncode, "run.json is damaged" in done.stdout) == (1, True)
    assert json.loads(harness("status", stored.path, "--json").stdout)["state"] == "done"


@pytest.mark.parametrize(
    ("override", "message"),
    [("agent.lr=0.5", "changes agent.lr from"), ("train.steps=10", "is behind the run")],
)
def test_a_resume_that_would_be_another_run_is_refused(stored, override, message):
    done = harness("resume", stored.path, override)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_an_edited_config_is_refused_by_name(stored):
    (stored.path / "config.yaml").write_text(
        (stored.path / "config.yaml").read_text().replace("seed: 0", "seed: 7")
    )
    assert "changes seed from 0 to 7" in harness("resume", stored.path, "train.steps=250").stderr


def test_a_spoiled_run_offers_a_fresh_start_which_reproduce_then_matches(stored):
    for path in (stored.path / "replay").glob("frames*"):
        path.write_bytes(b"")
    assert stored.resume("train.steps=200").wait() == 1
    assert f"resume {stored.path} --from-start" in stored.output
    assert stored.resume("--from-start").wait() == 0, stored.output
    assert (stored.record["steps"], stored.record["exact"], harness("verify", stored.path).returncode) == (
        200,
        True,
        0,
    )
    done = harness("reproduce", stored.path)
    assert (done.returncode, "The runs match" in done.stdout) == (0, True)


def test_reproduce_names_the_first_step_that_differs_and_what_changed(stored):
    record = stored.record
    record["provenance"]["setting"]["package torch"] = "0.1"
    (stored.path / "run.json").write_text(json.dumps(record))
    header, first, *rest = (stored.path / "episodes.csv").read_text().splitlines(keepends=True)
    step, _, length = first.split(",")
    (stored.path / "episodes.csv").write_text("".join([header, f"{step},-1,{length}", *rest]))
    done = harness("reproduce", stored.path)
    assert (done.returncode, f"first at step {step}, in episodes.csv" in done.stdout) == (1, True)
    assert "package torch from 0.1 to" in done.stdout
