"""A run in the caller's own process, with --debug."""

import json

from driver import Run
from tests.inprocess import Trainer
from tests.support import ENVS, QUICK, harness

ENV = """
import os, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    steps = 0

    def step(self, action):
        Pole.steps += 1
        if Pole.steps == 3:
            print("in process", os.getpid())
            breakpoint()
        return super().step(action)
"""


def test_print_and_breakpoint_work_and_the_run_is_an_ordinary_one(tmp_path, monkeypatch):
    code = tmp_path / "code"
    code.mkdir()
    (code / "pole.py").write_text(ENV)
    monkeypatch.syspath_prepend(code)
    overrides = [
        *QUICK,
        "env=gym",
        "env.id=pole:Pole",
        "env.sidecar=true",
        "train.runners=2",
        "runtime=local",
    ]
    where = [f"env.code={code}", f"run.root={tmp_path}", "run.name=r"]
    done = harness("--debug", *overrides, *where, "train.steps=200", input="p Pole.steps * 111\nc\n")
    assert done.returncode == 0, done.stderr
    assert "(Pdb) 333" in done.stdout, done.stderr
    assert f"> {code}/pole.py" in done.stdout, done.stderr

    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert harness("resume", tmp_path / "r", "--debug", "train.steps=300").returncode == 0
    run = Run(tmp_path / "r")
    assert run.resume("train.steps=400").wait() == 0, run.output
    assert run.result == Trainer(tmp_path / "alone", *overrides, "train.steps=400").train().result
    assert run.record["exact"] is True
    assert json.loads(harness("eval", run.path, "--json").stdout)["step"] == 400


def test_a_scripts_error_has_its_whole_traceback_and_no_restart(tmp_path):
    source = "from harness import job\nfor step in job.current().steps():\n    print(input(), 1 / (1 - step))"
    (tmp_path / "train.py").write_text(source)
    done = harness("run", "--debug", "run.name=r", "--", "python", "train.py", cwd=tmp_path, input="a\nb\n")
    assert done.returncode == 1
    assert "a 1.0" in done.stdout
    assert 'train.py", line 3' in done.stderr
    record = Run(tmp_path / "runs/r").record
    assert record["state"] == "failed"
    assert record["restarts"] == 0
    assert "at step 1. ZeroDivisionError" in record["message"]


def test_a_new_run_with_a_folder_of_code_is_evaluated(tmp_path):
    task = [*QUICK, "env=gym", "env.id=score_envs:Sign", f"env.code={ENVS}", "eval.every_steps=20"]
    done = harness("--debug", *task, "train.steps=20", f"run.root={tmp_path}", "run.name=r")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "r/best.safetensors").exists()
