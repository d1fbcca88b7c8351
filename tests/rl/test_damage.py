"""Whatever is damaged, a run keeps its training."""

import pytest

from harness.errors import NoGoodCheckpoint, ReplayOutOfReach
from harness.storage import policies
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from tests.inprocess import Trainer
from tests.replay.test_store import SPOILERS
from tests.support import CARTPOLE, QUICK, flip

STEPS = ["env=cartpole", "train.steps=600", "checkpoint.every_steps=200"]


def start_of(trainer):
    return trainer.sent("restored")[0]["step"]


@pytest.mark.parametrize(
    ("spoil", "name"), list(zip(SPOILERS, ["steps", "vectors", "first-vectors", "steps"], strict=True))
)
def test_a_damaged_replay_file_is_repaired_and_the_run_goes_on_from_its_newest_checkpoint(
    copy, finished, spoil, name
):
    SPOILERS[spoil](copy / f"replay/{name}-000000-0.bin")
    resumed = Trainer(copy, *CARTPOLE).train()
    (repaired,) = resumed.sent("repaired")
    (file,) = repaired["files"]
    assert f"{name}-000000-0.bin" in file
    assert start_of(resumed) == 400
    assert resumed.result == finished.result
    assert not resumed.sent("inexact", "corrupt")


def test_an_older_checkpoint_is_taken_where_only_that_keeps_the_result(copy, finished):
    for lane in "01":
        flip(copy / f"replay/steps-000000-{lane}.bin", 40 * 32)  # Rows 320 and 328.
    resumed = Trainer(copy, *CARTPOLE).train()
    assert start_of(resumed) == 200
    assert resumed.result == finished.result
    assert resumed.sent("inexact") == []
    assert (copy / "spare/bad-400").is_dir()


@pytest.mark.parametrize("agent", [QUICK, ["agent=ppo", "agent.rollout_steps=500", "agent.epochs=1"]])
def test_a_run_goes_on_without_what_cannot_be_repaired_and_says_so(tmp_path, agent):
    Trainer(tmp_path, *agent, *STEPS, "train.steps=400").train()
    for lane in "01":
        flip(tmp_path / f"replay/vectors-000000-{lane}.bin", 0)
    resumed = Trainer(tmp_path, *agent, *STEPS).train()
    assert start_of(resumed) == 400
    assert resumed.run.step == 600
    assert "without 4 transitions" in resumed.sent("inexact")[0]["reason"]
    assert len({each["weights_sha256"] for each in resumed.sent("restored", "checkpoint")}) == 2


def test_a_replay_that_is_out_of_reach_for_one_start_costs_nothing(copy, finished):
    (copy / "replay").rename(copy / "away")
    with pytest.raises(ReplayOutOfReach):
        Trainer(copy, *CARTPOLE)
    assert policies.latest(RunFolder(copy)).step == 400
    (copy / "away").rename(copy / "replay")
    resumed = Trainer(copy, *CARTPOLE).train()
    assert start_of(resumed) == 400
    assert resumed.result == finished.result


def test_what_was_set_aside_gives_its_weights_and_is_looked_at_again(copy, finished):
    for step in (200, 400):
        (copy / f"ckpt/{step}").rename(copy / f"spare/bad-{step}")
    assert policies.latest(RunFolder(copy)).step == 400
    resumed = Trainer(copy, *CARTPOLE).train()
    assert start_of(resumed) == 400
    assert resumed.result == finished.result
    assert (copy / "spare/bad-200").is_dir()


def test_with_no_good_checkpoint_nothing_is_moved_or_overwritten(copy):
    for step in (200, 400):
        flip(copy / f"ckpt/{step}/state.safetensors")
    episodes = (copy / "episodes.csv").read_bytes()
    with pytest.raises(NoGoodCheckpoint):
        Trainer(copy, *CARTPOLE)
    assert (copy / "episodes.csv").read_bytes() == episodes
    assert Checkpoints(RunFolder(copy)).steps() == [200, 400]


def test_a_runs_only_checkpoint_has_a_copy(tmp_path, finished):
    Trainer(tmp_path, *CARTPOLE, "train.steps=200").train()
    for _ in range(2):
        flip(tmp_path / "ckpt/200/state.safetensors")
        resumed = Trainer(tmp_path, *CARTPOLE)
    resumed.train()
    assert start_of(resumed) == 200
    assert resumed.result == finished.result
    assert sorted(path.name for path in tmp_path.glob("spare/*-200*")) == ["bad-200", "bad-200+"]


def test_a_table_that_is_gone_with_its_copy_costs_its_rows_and_no_weight(copy, finished):
    (copy / "episodes.csv").unlink()
    flip(copy / "spare/episodes.copy", 30)
    resumed = Trainer(copy, *CARTPOLE).train()
    assert start_of(resumed) == 400
    weights, _, metrics = resumed.result
    unbroken_weights, _, unbroken_metrics = finished.result
    assert weights == unbroken_weights
    assert metrics == unbroken_metrics
    assert "episodes.csv and its copy" in resumed.sent("inexact")[0]["reason"]
