"""A killed trainer's successor is the copy that it forked after its imports, wherever that is safe."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import faults
from bootstrap import ROOT
from driver import is_gone, until
from tests.support import ENVS, troubled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has spares.")
WORK = [*troubled(), "agent.module=own_parts:Jittery", "budget.memory=1GiB", "checkpoint.every_steps=200"]
UNDISTURBED = """
import json, pathlib, sys
from tests.inprocess import Trainer
print(json.dumps(Trainer(pathlib.Path("steady").resolve(), *sys.argv[1:]).train().result[0]))
"""


def next_trainer(run, past_step):
    """Holds a trainer still once it has come further than this, and returns it, its spare and its step."""

    def has_come_far():
        job = faults.is_training(run) and run.job("trainer")
        return job and faults.step_of(job) > past_step and job

    trainer = run.until(has_come_far, every_s=0.02)
    assert trainer, run.output
    trainer.suspend()
    (spare,) = trainer.children()
    return trainer, spare, faults.step_of(trainer)


def kill(run, trainer):
    starts = len(run.events("start", "resume"))
    trainer.kill()
    assert run.until(lambda: len(run.events("start", "resume")) > starts, every_s=0.02), run.output


@pytest.mark.parametrize("runtime", ["local", pytest.param("docker", marks=pytest.mark.docker)])
def test_spares_take_over_in_turn_and_the_weights_are_those_of_one_plain_process(new_run, tmp_path, runtime):
    run = new_run(*WORK, f"runtime={runtime}", "train.steps=1000000").start()
    trainer, spare, step = next_trainer(run, 300)
    for _ in range(2):
        kill(run, trainer)
        trainer, next_spare, step = next_trainer(run, step)
        assert trainer == spare
        spare = next_spare

    # A container with a dead trainer's files in it is not used again, and neither is a dead spare.
    keeper = trainer.parent()
    if runtime == "docker":
        Path(f"/proc/{trainer.pid}/root/tmp/.X1-lock").touch()
    else:
        spare.kill()
        until(lambda: is_gone(spare))
    kill(run, trainer)
    assert is_gone(keeper)
    assert is_gone(spare)

    trainer, spare, step = next_trainer(run, step)
    trainer.resume()
    run.supervisor.terminate()
    assert run.wait() == 130, run.output
    assert is_gone(spare)
    assert [event["detail"] for event in run.events("crash", "oom", "hang")] == ["signal SIGKILL"] * 3
    assert run.record["restarts"] == 3
    assert run.record["exact"] is True
    if runtime == "local":
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ENVS)])}
        command = [sys.executable, "-c", UNDISTURBED, *WORK, f"train.steps={run.record['steps']}"]
        plain = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
        assert run.record["weights_sha256"] == json.loads(plain.stdout.splitlines()[-1])
