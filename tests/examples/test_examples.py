"""The programs in examples/, as a user runs them."""

import ast
import difflib

import pytest

from bootstrap import ROOT
from harness import api

EXAMPLES = ROOT / "examples"
COMMON = [f"env.code={EXAMPLES}", "env=cartpole", "budget.memory=1GiB", "train.log_every_steps=500"]
CASES = {
    "ppo": [
        "agent=script",
        "agent.path=ppo.py",
        "train.envs=4",
        "train.steps=20000",
        "checkpoint.every_steps=1500",
    ],
    "dqn": [
        "agent=script",
        "agent.path=dqn.py",
        "env.sidecar=true",
        "train.envs=2",
        "train.steps=7000",
        "checkpoint.every_steps=700",
    ],
    "bonus": [
        "agent=custom",
        "agent.target=bonus:CuriousPpo",
        "train.steps=6000",
        "checkpoint.every_steps=700",
    ],
}
HOG = ["/opt/venv/bin/python", "-c", "held = [b'.' * 2**24 for _ in range(56)]"]


@pytest.mark.docker
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn", "bonus"])
def test_three_kills_and_an_oom_change_no_weight_episode_or_metric(new_run, name):
    unbroken, run = (new_run(*COMMON, *CASES[name], "runtime=docker") for _ in range(2))
    assert unbroken.start().wait() == 0, unbroken.output
    run.start()
    faults = [
        lambda: run.job("trainer").kill(),
        lambda: run.containers("trainer")[0].kill(),
        lambda: run.containers("trainer")[0].exec_run(HOG),
        lambda: run.workers()[-1].kill() if name == "ppo" else run.job("trainer").kill(),
    ]
    for done, fault in enumerate(faults):
        assert run.until(lambda done=done: len(run.events("start", "resume")) > done), run.output
        checkpoints = len(run.events("checkpoint"))
        assert run.until(lambda seen=checkpoints: len(run.events("checkpoint")) > seen, every_s=0.02), (
            run.output
        )
        fault()
    assert run.wait() == 0, run.output
    causes = [event["kind"] for event in run.events("crash", "oom") if event["role"] == "trainer"]
    assert causes == ["crash", "crash", "oom", "crash"]
    assert run.record["exact"] is True
    assert run.result == unbroken.result
    assert api.verify(run.path).ok
    assert run.record["recent_return"] > 35  # Random play gets 22.


@pytest.mark.slow
def test_the_stable_baselines3_script_survives_a_kill_exactly(new_run):
    overrides = ["agent=script", "agent.path=baselines.py", *COMMON, "env=pendulum", "runtime=local"]
    overrides += ["agent.settings.width=8", "train.steps=500", "checkpoint.every_steps=130"]
    unbroken = new_run(*overrides)
    run = new_run(*overrides)
    assert unbroken.start().wait() == 0, unbroken.output
    assert run.start().until(lambda: run.events("checkpoint")), run.output
    run.job("trainer").children()[0].kill()
    assert run.wait() == 0, run.output
    assert run.record["restarts"] == 1
    assert run.record["exact"] is True
    assert run.result == unbroken.result
    assert "train/critic_loss" in run.result[2].decode()
    assert (run.path / "work/model.zip").stat().st_size > 0


def test_the_ppo_differs_from_the_same_without_the_harness_by_ten_lines_at_most():
    paths = (ROOT / "scripts/benchmarks/peers/plain_ppo.py", EXAMPLES / "ppo.py")
    plain, ours = ([line for line in path.read_text().splitlines() if line] for path in paths)
    assert "harness" not in "".join(plain)
    assert len([line for line in difflib.ndiff(plain, ours) if line[0] in "+-"]) <= 10


def test_they_import_only_what_is_public():
    nodes = [node for path in EXAMPLES.glob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    names = {
        f"{node.module}.{each.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for each in node.names
    }
    public = {"harness.job", "harness.rl", "harness.sb3", "harness.agents.Ppo"}
    assert {name for name in names if name.startswith("harness")} == public
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    assert [name for name in attributes if name.startswith("_") and not name.startswith("__")] == []
