"""What commit 4096509 stored opens whole, and goes on as it would have under that commit."""

import csv
import json
import shutil

import numpy as np
import pytest

from driver import Run, Sweep
from harness import api
from harness.storage import policies
from harness.storage.folder import RunFolder
from tests.support import harness


def under_release(release, path, *overrides, kind=Run):
    return kind(path, *overrides, environment={"PYTHONPATH": str(release / "source"), "PYTHONSAFEPATH": "1"})


@pytest.mark.parametrize(("name", "step"), [("pictures", 170), ("rollout", 150)])
def test_a_stored_run_goes_on_to_the_weights_that_the_release_reaches(release, name, step):
    today = Run(release / "runs" / name)
    then = under_release(release, shutil.copytree(today.path, release / name))
    assert api.verify(today.path).good_checkpoints[-1] == step
    for run in (today, then):
        run.resume("train.steps=300")
    assert (today.wait(), then.wait()) == (0, 0), today.output + then.output
    assert (today.events("resume")[-1]["step"], today.events("corrupt", "inexact")) == (step, [])
    assert (today.result[:2], api.verify(today.path).ok) == (then.result[:2], True)
    ours, theirs = (list(csv.DictReader(run.result[2].decode().splitlines())) for run in (today, then))
    for our_row, their_row in zip(ours, theirs, strict=True):
        is_new = int(our_row["step"]) > step  # A new score never goes into the column of the old ones.
        our_score = our_row["eval_score" if is_new else "eval_return"]
        assert bool(our_score) == bool(their_row.pop("eval_return"))
        assert not (is_new and our_row["eval_return"])
        assert their_row.items() <= our_row.items()
    sources = [run.record["provenance"]["changed"].get("harness_source") for run in (today, then)]
    assert sources[1] is None


def test_a_stored_run_whose_updates_are_now_compiled_goes_on_closely_and_says_so(release):
    today = Run(shutil.copytree(Sweep(release / "runs/sweep").job_run(0).path, release / "today"))
    then = under_release(release, shutil.copytree(today.path, release / "then"))
    for run in (today, then):
        run.resume("train.steps=200")
    assert (today.wait(), then.wait()) == (0, 0), today.output + then.output
    ours, theirs = (policies.latest(RunFolder(run.path)).weights for run in (today, then))
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)
    assert "to 2 + compiled updates" in today.record["inexact_reasons"][-1]


def test_a_stored_runs_policies_play_and_export(release):
    path = release / "runs/rollout"
    assert api.evaluate(path, episodes=1, best=True).step == 102
    assert api.load_policy(path).act(np.zeros(4)) in (0, 1)
    assert api.export(path).path.stat().st_size > 0


def test_a_stored_sweep_shows_reports_and_goes_on(release):
    sweep = Sweep(release / "runs/sweep")
    assert [(job["state"], job["steps"]) for job in api.status(sweep.path)["jobs"]] == [("done", 130)] * 2
    assert (api.verify(sweep.path).ok, "seed=2" in api.report(sweep.path).read_text()) == (True, True)
    assert sweep.resume("train.steps=200").wait() == 0, sweep.output
    assert [(row["state"], row["steps"]) for row in sweep.table] == [("done", "200")] * 2
    assert sweep.job_run(1).events("resume")[-1]["step"] == 130


@pytest.mark.docker
@pytest.mark.slow
def test_a_docker_run_of_the_release_goes_on_in_its_own_image_under_todays_supervisor(release, engine):
    overrides = ["+experiment=smoke", "runtime=docker", "eval.max_steps=20"]
    old = under_release(release, release / "old", *overrides, "train.steps=200")
    assert old.start().wait() == 0, old.output
    image = old.record["provenance"]["setting"]["image"]
    further = ["train.steps=1000", "eval.every_steps=0"]  # That release drops an evaluation that is killed.
    unbroken = Run(shutil.copytree(old.path, release / "unbroken")).resume(*further)

    run = Run(old.path).resume(*further)
    try:
        assert run.until(lambda: run.record["steps"] > 250), run.output
        images = {each.image.id for each in run.containers()}
        run.job("sim").kill()
        run.until(lambda: run.record["sim_restarts"])
        run.job("trainer").kill()
        assert (run.wait(), unbroken.wait()) == (0, 0), run.output
    finally:
        run.end()
        unbroken.end()
    assert (images, image != engine.image_id, run.events("changed")) == ({image}, True, [])
    assert [event["role"] for event in run.events("crash")] == ["sim", "trainer"]
    assert (run.result, run.record["exact"], run.record["format"]) == (unbroken.result, True, 1)
    assert json.loads(harness("eval", run.path, "--episodes=1", "--json").stdout)["step"] == 1000
    assert run.resume("env.sidecar=false", "train.steps=1010").wait() == 0, run.output  # Its own probe.
