"""A bug in the env does not end the run: its episodes are skipped, or its code is updated."""

import csv
import shutil

import pytest

from harness import api
from harness.errors import EnvFault, Refused
from tests.inprocess import Trainer
from tests.support import ENVS, QUICK, harness

BUGGY = [*QUICK, "env=gym", "env.id=awkward:Buggy", "train.steps=500"]
SKIPPING = [*BUGGY, "env.skip_failing_episodes=true"]


@pytest.mark.parametrize("kwargs", [["how=raise"], ["how=bad_value"], ["at=0"]], ids=str)
def test_an_episode_that_always_fails_is_skipped_and_the_run_still_has_one_result(tmp_path, kwargs):
    common = [*SKIPPING, *(f"+env.kwargs.{each}" for each in kwargs), "train.envs=2", "env.frame_stack=2"]
    unbroken = Trainer(tmp_path / "unbroken", *common).train()
    for steps in (150, 500):
        broken = Trainer(tmp_path / "broken", *common, f"train.steps={steps}").train()
    assert broken.result == unbroken.result
    assert broken.sent("inexact") == []
    skipped = unbroken.sent("skipped")
    rows = csv.DictReader(unbroken.folder.episodes.open())
    assert len(skipped) >= 3
    assert all(each["seed"] % 1000 < 200 for each in skipped)
    cut = [(row["return"], row["length"]) for row in rows if int(row["length"]) < 8]
    if kwargs == ["at=0"]:  # An episode whose reset fails has no row.
        assert cut == []
    else:
        assert cut == [("4.0", "5")] * len(skipped)


def test_a_failure_that_does_not_come_again_is_not_skipped(tmp_path):
    flaky = Trainer(tmp_path / "flaky", *SKIPPING, "+env.kwargs.how=once").train()
    sound = Trainer(tmp_path / "sound", *SKIPPING, "+env.kwargs.share=0").train()
    assert flaky.result == sound.result
    assert flaky.sent("skipped") == []


def test_an_env_that_fails_in_every_episode_is_not_skipped_for_ever(tmp_path):
    with pytest.raises(EnvFault, match=r"21 episodes in a row.*no solution"):
        Trainer(tmp_path, *SKIPPING, "+env.kwargs.share=1").train()


@pytest.mark.slow
def test_a_failed_run_goes_on_by_skipping_and_then_with_updated_code_and_is_reproduced(new_run, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    source = shutil.copy(ENVS / "awkward.py", code / "awkward.py")
    overrides = [*BUGGY, f"env.code={code}", "env.kwargs.share=0.05", "seed=2", "train.retries=1"]
    overrides.append("env.ignore_state=[WORLD]")  # It notes the failed seeds, which only how=once reads.
    run = new_run(*overrides, "runtime=local", "budget.memory=1GiB", "checkpoint.every_steps=100")
    assert run.start().wait() == 1
    assert f"env.code={code}" in run.record["message"]
    assert "skip_failing_episodes=true" in run.record["message"]

    buggy = source.read_text()
    assert "self.share = share" in buggy
    source.write_text(buggy.replace("self.share = share", "self.share = 0; self.gravity = 5"))
    with pytest.raises(Refused, match="Only `resume` takes other code"):
        api.evaluate(run.path, [f"env.code={code}"])
    assert run.resume("env.skip_failing_episodes=true").wait() == 0, run.output
    assert "goes on with its own, older copy" in run.output
    assert "Episodes skipped" in run.output
    assert "Errors that were raised on the way" in run.output
    skipped = run.record["skipped"]
    assert skipped
    assert [each["step"] for each in skipped] == [event["step"] for event in run.events("skipped")]

    run.resume(f"env.code={code}", "env.skip_failing_episodes=false", "train.steps=1500")
    assert run.wait() == 0, run.output
    assert [each["step"] for each in run.record["mended"]] == [500]
    assert run.record["exact"]
    assert run.record["skipped"] == skipped
    assert api.verify(run.path).ok
    done = harness("reproduce", run.path)
    assert done.returncode == 0, done.stdout
    assert "The runs match" in done.stdout, done.stdout
