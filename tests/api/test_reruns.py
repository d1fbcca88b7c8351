"""run.if_exists=resume, train.time_limit, and the signals that schedulers send."""

import os
import signal

import pytest

from harness import api
from harness.host.runs import rerunning
from tests.support import CARTPOLE

LOCAL = [*CARTPOLE, "runtime=local", "budget=small", "eval.every_steps=0"]


def test_one_command_starts_a_run_goes_on_with_it_and_finds_it_done(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "requirements.txt").write_text("packaging\n")
    command = [*LOCAL, "run.if_exists=resume", "env.pip=requirements.txt", "replay.capacity=auto"]
    first = api.train([*command, "train.steps=100000000", "train.time_limit=1s"])
    assert first.state == "stopped"
    assert first.exit_code == 130
    assert "train.time_limit, 1s" in first.message

    second = api.train([*command, f"train.steps={first.record.steps + 300}"])
    assert second.path == first.path
    assert second.state == "done"
    assert second.record.config["train"]["time_limit"] is None
    assert "already done" in api.train([*command, f"train.steps={second.record.steps}"]).message
    with pytest.raises(api.Refused, match=r"agent\.lr from .* another run"):
        api.train([*command, f"run.name={first.path.name}", "agent.lr=0.5"])
    assert os.listdir("runs") == [first.path.name]  # noqa: PTH208


def test_a_folder_that_a_kill_left_half_made_is_cleared_and_any_other_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(rerunning, "LAYING_OUT_S", 0)
    for name, file in (("half", "config.yaml.tmp"), ("mine", "notes.txt")):
        (tmp_path / name / "spare").mkdir(parents=True)
        (tmp_path / name / file).touch()
    command = [*LOCAL, "run.if_exists=resume", f"run.root={tmp_path}", "train.time_limit=1s"]
    assert api.train([*command, "run.name=half"]).record.starts == 1
    with pytest.raises(api.Refused, match="not a run folder"):
        api.train([*command, "run.name=mine"])
    assert (tmp_path / "mine/notes.txt").exists()


def test_a_schedulers_warnings_are_one_stop_with_a_checkpoint(new_run):
    run = new_run(*LOCAL, "train.steps=100000000", "checkpoint.every_steps=100000000").start()
    reached = run.until(lambda: run.events("start") and run.record["steps"])
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        run.supervisor.send_signal(number)
    assert run.wait() == 130
    assert run.record["checkpoint_step"] >= reached


@pytest.mark.slow
def test_one_command_starts_a_sweep_goes_on_with_it_and_refuses_another(tmp_path):
    command = [*LOCAL, "seed=1,2", "run.if_exists=resume", f"run.root={tmp_path}", "run.name=s"]
    command += ["train.steps=100000000", "train.time_limit=40s"]
    first = api.sweep(command)
    second = api.sweep(command)
    assert first.exit_code == 130
    assert "train.time_limit" in first.message
    assert 0 < first.jobs[0].steps < second.jobs[0].steps
    with pytest.raises(api.Refused, match="started with other settings"):
        api.sweep([*command, "agent.lr=0.5"])
