"""What commits 4096509 and 3166009 stored opens whole, and goes on as it would have under that commit."""

import csv
import json
import shutil

import numpy as np
import pytest

from driver import Run, Sweep
from harness import api
from harness.storage import policies, score_columns
from harness.storage.folder import RunFolder
from tests.support import harness

RELEASES = ["release_1", "release_2"]
SMOKE = ["+experiment=smoke", "runtime=docker", "eval.max_steps=20", "train.steps=200"]
FURTHER = ["train.steps=600", "eval.every_steps=0"]


@pytest.fixture
def release(request):
    return request.getfixturevalue(request.param)


def under_release(release, path, *overrides):
    environment = {"PYTHONPATH": str(release / "source"), "PYTHONSAFEPATH": "1"}
    return Run(path, *overrides, environment=environment)


def resumed_by_both(release, path, *overrides):
    """Resumes the run under today's code, and a copy of it under the release's."""
    today = Run(path)
    then = under_release(release, shutil.copytree(path, release / "then"))
    try:
        today.resume(*overrides)
        then.resume(*overrides)
        assert today.wait() == 0, today.output
        assert then.wait() == 0, then.output
    finally:
        today.end()
        then.end()
    return today, then


def metrics(run):
    return list(csv.DictReader(run.result[2].decode().splitlines()))


@pytest.mark.parametrize(
    ("release", "name", "step"),
    [
        ("release_1", "pictures", 170),
        ("release_1", "rollout", 150),
        ("release_2", "pictures", 170),
        ("release_2", "rollout", 150),
        ("release_2", "retired", 130),
        ("release_2", "fork", 240),
    ],
    indirect=["release"],
)
def test_a_stored_run_goes_on_to_the_weights_that_the_release_reaches(release, name, step):
    path = release / "runs" / name
    assert api.verify(path).good_checkpoints[-1] == step
    today, then = resumed_by_both(release, path, "train.steps=300")

    assert today.events("resume")[-1]["step"] == step
    assert today.events("corrupt", "inexact") == []
    assert today.record["weights_sha256"] == then.record["weights_sha256"]
    assert today.result[1] == then.result[1]
    assert api.verify(path).ok
    assert "harness_source" not in then.record["provenance"]["changed"]

    for ours, theirs in zip(metrics(today), metrics(then), strict=True):
        their_score = theirs.pop(score_columns.WHOLE)
        assert theirs.items() <= ours.items()
        if int(ours["step"]) <= step:
            assert ours[score_columns.WHOLE] == their_score
            continue
        assert not ours[score_columns.WHOLE]  # A new score never goes into the column of the old ones.
        our_score = ours.get(score_columns.WHOLE_IN_AN_OLD_RUN) or ours.get(score_columns.cut(20))
        assert bool(our_score) == bool(their_score)


def test_a_stored_run_whose_updates_are_now_compiled_goes_on_closely_and_says_so(release_1):
    path = shutil.copytree(Sweep(release_1 / "runs/sweep").job_run(0).path, release_1 / "today")
    today, then = resumed_by_both(release_1, path, "train.steps=200")
    ours = policies.latest(RunFolder(today.path)).weights
    theirs = policies.latest(RunFolder(then.path)).weights
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)
    assert "to 2 + compiled updates" in today.record["inexact_reasons"][-1]


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_a_stored_runs_policies_play_and_export(release):
    path = release / "runs/rollout"
    assert api.evaluate(path, episodes=1, best=True).step == 102
    assert api.load_policy(path).act(np.zeros(4)) in (0, 1)
    assert api.export(path).path.stat().st_size > 0


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_a_stored_sweep_shows_reports_and_goes_on(release):
    sweep = Sweep(release / "runs/sweep")
    jobs = api.status(sweep.path)["jobs"]
    assert [job["state"] for job in jobs] == ["done", "done"]
    assert [job["steps"] for job in jobs] == [130, 130]
    assert api.verify(sweep.path).ok
    assert "seed=2" in api.report(sweep.path).read_text()

    assert sweep.resume("train.steps=200").wait() == 0, sweep.output
    assert [row["state"] for row in sweep.table] == ["done", "done"]
    assert [row["steps"] for row in sweep.table] == ["200", "200"]
    assert sweep.job_run(1).events("resume")[-1]["step"] == 130


def test_a_job_of_a_stored_sweep_goes_on_to_the_weights_that_the_release_reaches(release_2):
    path = shutil.copytree(Sweep(release_2 / "runs/sweep").job_run(0).path, release_2 / "today")
    today, then = resumed_by_both(release_2, path, "train.steps=200")
    assert today.record["weights_sha256"] == then.record["weights_sha256"]


def test_a_stored_search_takes_another_trial(release_2):
    search = Sweep(release_2 / "runs/search")
    assert api.verify(search.path).ok
    assert search.resume("search.trials=3", "search.episodes=5").wait() == 0, search.output
    assert len(search.table) == 3
    assert search.job_run(2).record["config"]["env"]["score"] is None


def test_the_best_config_of_a_stored_search_trains_to_its_trials_weights(release_2):
    search = Sweep(release_2 / "runs/search")
    again = api.train([f"run.root={release_2}"], config_file=search.path / "best.yaml")
    assert again.record.weights_sha256 == search.job_run(0).record["weights_sha256"]


def test_a_stored_pack_of_a_fork_is_reproduced(release_2):
    pack = release_2 / "runs/fork.pack.zip"
    done = harness("reproduce", pack, "--yes", "runtime=local", f"run.root={release_2 / 'again'}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The runs match" in done.stdout


@pytest.mark.docker
@pytest.mark.slow
def test_a_docker_run_of_commit_3166009_stays_exact_in_todays_image(release_2, engine):
    old = under_release(release_2, release_2 / "old", *SMOKE)
    assert old.start().wait() == 0, old.output
    assert old.record["provenance"]["setting"]["image"] != engine.image_id

    today, then = resumed_by_both(release_2, old.path, *FURTHER)
    assert "speak another protocol" in today.output
    assert today.record["provenance"]["changed"]["image"] == engine.image_id
    assert "image" not in then.record["provenance"]["changed"]
    assert today.record["exact"]
    assert today.record["weights_sha256"] == then.record["weights_sha256"]
    assert today.result[1] == then.result[1]


@pytest.mark.docker
@pytest.mark.slow
def test_a_docker_run_of_commit_4096509_goes_on_in_todays_image(release_1, release_2, engine):
    # With the later release's locks, the two old images share their large layer.
    recipe = shutil.copytree(release_2 / "source/docker", release_1 / "source/docker") / "Dockerfile"
    stages, copying, _ = recipe.read_text().partition("COPY harness /opt/app/harness\n")
    recipe.write_text(f"{stages}{copying}RUN /opt/venv/bin/python -m compileall -q /opt/app/harness\n")
    old = under_release(release_1, release_1 / "old", *SMOKE)
    assert old.start().wait() == 0, old.output

    today = Run(old.path).resume(*FURTHER)
    assert today.wait() == 0, today.output
    assert today.events("resume")[-1]["step"] == 200
    assert today.record["provenance"]["changed"]["image"] == engine.image_id
    assert json.loads(harness("eval", today.path, "--episodes=1", "--json").stdout)["step"] == 600
