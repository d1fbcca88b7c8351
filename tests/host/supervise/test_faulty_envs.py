"""Envs that crash, hang and leak, under the local runtime."""

import json
import re

import psutil
import pytest

from driver import is_gone
from harness.util import seeds
from tests.inprocess import Trainer
from tests.support import harness, troubled

LOCAL = ["runtime=local", "train.steps=1200", "env.timeout_s=2", "budget.memory=1100MiB"]


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    return Trainer(tmp_path_factory.mktemp("steady"), *troubled(), *LOCAL).train().result


@pytest.mark.parametrize("sidecar", [True, False], ids=["in the sidecar", "in the trainer"])
@pytest.mark.parametrize(
    ("trouble", "kind"),
    [
        ({"fault": "abort", "at": 1000}, "crash"),
        ({"fault": "hang", "at": 1000}, "hang"),
        ({"leak_kib": 650}, "oom"),
    ],
    ids=["crash", "hang", "leak"],
)
def test_a_faulty_env_trains_to_the_steady_ones_weights(new_run, steady, trouble, kind, sidecar):
    run = new_run(
        *troubled(**trouble), *LOCAL, f"env.sidecar={sidecar}", "checkpoint.every_steps=600"
    ).start()
    assert run.wait() == 0, run.output
    failures = {(event["kind"], event["role"]) for event in run.events("oom", "crash", "hang")}
    assert failures == {(kind, "sim" if sidecar else "trainer")}
    assert run.record["restarts"] == (0 if sidecar else 1)
    assert run.record["exact"] is True
    assert run.result == steady
    helpers = [int(pid) for pid in re.findall(r"helper (\d+)", (run.path / "run.log").read_text())]
    assert len(helpers) == (2 if kind == "hang" else 0)
    assert all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in helpers)


@pytest.mark.slow
def test_a_slow_starter_that_ignores_its_seed_finishes_and_says_that_it_is_not_exact(new_run):
    run = new_run(*troubled(fault="raise", seeded=False, start_s=3), *LOCAL, "env.sidecar=true").start()
    assert run.wait() == 0, run.output
    assert "Warning: The run will not be exact" in run.output
    (crash,) = run.events("crash", "hang")
    assert "RuntimeError: the wheels came off, at troubled.py line" in crash["detail"]
    assert run.record["exact"] is False
    assert len(run.events("inexact")) == 1


@pytest.mark.slow
def test_an_endless_episode_whose_rebuild_keeps_dying_is_cut_short(new_run):
    run = new_run(*troubled(fault="abort", endless=True), *LOCAL, "env.sidecar=true").start()
    assert run.wait() == 0, run.output
    assert "kept dying" in run.record["inexact_reasons"][0]
    assert (run.path / "episodes.csv").read_text().splitlines()[1:] == ["699,699.0,699"]


def test_a_nan_fails_at_once_names_the_value_and_keeps_the_checkpoints(new_run):
    run = new_run(*troubled(fault="not_a_number"), *LOCAL, "checkpoint.every_steps=300").start()
    assert run.wait() == 1
    assert "observation[1] is nan" in run.record["message"]
    assert run.record["state"] == "failed"
    assert run.record["restarts"] == 0
    assert "Traceback" not in run.output
    assert json.loads(harness("verify", run.path, "--json").stdout)["good_checkpoints"] == [300, 600, 699]


@pytest.mark.parametrize(
    "sidecar", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["in the sidecar", "in the trainer"]
)
def test_an_evaluation_episode_that_kills_its_process_leaves_no_score(new_run, steady, sidecar):
    second_episode = seeds.derive(0, seeds.Stream.EVALUATION, 1)
    trouble = troubled(fault="abort", by_seed=True, at=second_episode)
    run = new_run(
        *trouble, *LOCAL, f"env.sidecar={sidecar}", "eval.every_steps=900", "train.retries=1"
    ).start()
    assert run.wait() == 0, run.output
    assert [(event["step"], event["episodes"]) for event in run.events("evaluation")] == [(900, 4)]
    assert run.events("evaluation")[0]["mean_return"] is None
    assert run.result[:2] == steady[:2]
    if sidecar:
        return
    second_episode = seeds.of_episode(0, seeds.Stream.TEST, 0, 1)
    played = harness("eval", run.path, f"env.kwargs.at={second_episode}", "--episodes", 5, "--json")
    assert played.returncode == 1
    evaluation = json.loads(played.stdout)
    assert evaluation["failed_episodes"] == 1
    assert evaluation["mean_return"] is None
