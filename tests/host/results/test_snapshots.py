import shutil

import pytest

from harness import api
from harness.config.compose import compose
from harness.host.plan import gathering
from harness.storage import policies
from harness.storage.checkpoints import weights_sha256
from harness.storage.folder import RunFolder
from tests.inprocess import Trainer
from tests.support import CARTPOLE, flip


def test_a_snapshot_has_the_weights_of_a_run_that_ends_there_and_changes_nothing(trained, tmp_path):
    shorter = Trainer(tmp_path / "shorter", *CARTPOLE, "train.steps=500").train()
    assert weights_sha256(api.load_weights(trained, step=500)) == shorter.result[0]
    whole = Trainer(tmp_path / "whole", *CARTPOLE).train()
    assert weights_sha256(api.load_weights(trained)) == whole.result[0]


def test_with_three_envs_a_step_names_the_snapshot_just_after_it(tmp_path):
    Trainer(tmp_path, *CARTPOLE, "train.envs=3", "checkpoint.snapshot_every_steps=250").train()
    folder = RunFolder(tmp_path)
    assert sorted(policies.snapshot_paths(folder)) == [252, 501]
    assert policies.at(folder, 250, envs=3).step == 252


def test_a_step_that_is_not_kept_or_is_damaged_is_refused(trained, tmp_path):
    with pytest.raises(api.Refused, match=r"at step 300\. It has: 200, 250, 400, 500, 600"):
        api.evaluate(trained, step=300)
    with pytest.raises(api.Refused, match="Give one of them"):
        api.export(trained, step=200, best=True)
    copy = shutil.copytree(trained, tmp_path / "copy")
    flip(copy / "snapshots/250.safetensors")
    with pytest.raises(api.HarnessError, match=r"250\.safetensors fails its checksum"):
        api.load_weights(copy, step=250)
    assert "250.safetensors" in " ".join(api.verify(copy).problems)


@pytest.mark.parametrize(
    ("name", "step"), [("@250", 250), ("/ckpt/400", 400), ("/snapshots/500.safetensors", 500)]
)
def test_init_from_names_a_step(trained, tmp_path, name, step):
    folder = RunFolder(tmp_path)
    _, given = gathering.gather(compose([*CARTPOLE, f"train.init_from={trained}{name}"]), folder)
    found = policies.Policy.unpack(given[folder.start_weights.name], "")
    assert found.step == step
    assert weights_sha256(found.weights) == weights_sha256(api.load_weights(trained, step=step))


def test_eval_plays_a_step_in_a_changed_env_and_the_report_keeps_it_apart(trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "copy")
    found = api.evaluate(copy, ["+env.kwargs.sutton_barto_reward=true"], episodes=3, step=250)
    assert found.step == 250
    assert found.returns == [-1] * 3
    with pytest.raises(api.Refused, match="wheels") as refusal:
        api.evaluate(copy, ["+env.kwargs.wheels=4"])
    assert "Traceback" not in str(refusal.value)
    assert "first copy" not in str(refusal.value)
    table = (api.report(copy).parent / "summary.csv").read_text()
    assert '"policy of step 250, env.kwargs.sutton_barto_reward=True",1,0,3,-1.0' in table
