"""However slow a step or an update is, a stop or a kill loses little."""

import time

import pytest

from harness import api
from harness.job import saving, timing
from harness.storage.checkpoints import Checkpoints
from harness.worker.protocol.link import Stopped
from tests.inprocess import Start, Trainer
from tests.worker.roles.test_script import script  # noqa: F401

PPO = ["agent=ppo", "env=cartpole", "agent.rollout_steps=96", "train.envs=3", "train.steps=400"]


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(("overrides", "steps"), [([], [5, 10]), (["checkpoint.every_s=0"], [])])
def test_slow_steps_get_a_checkpoint_by_the_clock(tmp_path, clock, overrides, steps):
    start = Start(tmp_path, "agent=script", "agent.path=x.py", "train.steps=12", *overrides)
    for _ in start.run.steps():
        clock[0] += 120
    assert [each["step"] for each in start.sent("checkpoint") if each["reason"] == "clock"] == steps


@pytest.mark.parametrize("rollout", [1, 3])
def test_a_stop_in_a_long_update_saves_at_once_and_repeats_only_that_update(tmp_path, clock, rollout):
    stopped = Trainer(tmp_path / "stopped", *PPO)
    fits = []

    def slow_fit(batch, step, fit=stopped.parts.agent.fit):
        clock[0] += 1
        stopped.link.stop_asked |= step == 96 * rollout
        fits.append(step)
        return fit(batch, step)

    stopped.parts.agent.fit = slow_fit
    with pytest.raises(Stopped):
        stopped.train()
    assert fits.count(96 * rollout) <= saving.STOP_PATIENCE_S + 2
    step_before_update = 96 * rollout - 3
    assert Checkpoints(stopped.folder).steps() == [step_before_update]
    assert stopped.sent("checkpoint")[-1]["step"] == step_before_update
    resumed = Trainer(tmp_path / "stopped", *PPO).train()
    assert resumed.result == Trainer(tmp_path / "whole", *PPO).train().result


def test_a_scripts_long_turns_are_foreseen_from_the_first(tmp_path, clock):
    start = Start(tmp_path, "agent=script", "agent.path=x.py", "train.steps=100")
    with pytest.raises(Stopped):
        for step in start.run.steps():
            if step == 0 or step % 20 != 0:
                continue
            for _ in range(10):
                clock[0] += timing.LONG_TURN_S / 2
                start.link.stop_asked |= step == 40
                start.run.beat()
    assert [each.step for each in Checkpoints(start.folder).all()] == [40]


def test_a_stop_that_could_not_save_says_so(new_run, script):  # noqa: F811
    source = """
        import os, time
        from harness import job
        run = job.current()
        for step in run.steps():
            while step == 5 and not run.probe:
                time.sleep(0.05)
                if run.link.stop_asked:
                    os._exit(9)
    """
    run = new_run(*script(source), "train.steps=10").start()
    assert run.until(lambda: run.record.get("steps") == 5), run.output
    assert api.stop(run.path)
    assert run.wait() == 130
    assert "steps 0 to 5 will run again" in run.output
