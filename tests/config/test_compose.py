import re
import shutil

import pytest

from harness.config import frozen
from harness.config.agents import KINDS
from harness.config.compose import amend, compose
from harness.config.values import value_at
from harness.errors import Refused
from harness.util import assets
from harness.util.assets import CONF_DIR

PRESETS = [f"{path.parent.name}={path.stem}" for path in sorted(CONF_DIR.glob("*/*.yaml"))]
NEEDS = {"agent=custom": ["agent.target=mine:Mine"], "agent=script": ["agent.path=train.py"]}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_composes_and_survives_being_frozen(preset):
    config = compose([preset, "env.id=Some-v0", *NEEDS.get(preset, [])])
    assert frozen.parse(frozen.dump(config)) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.lrr=1", "agent=dqn has no setting agent.lrr. Did you mean agent.lr?"),
        ("steps=5", "Did you mean train.steps?"),
        ("agent=dqm", f"Choose from: {', '.join(sorted(KINDS))}."),
        ("agent=ppo agent.learning_starts=5", "agent=ppo has no setting agent.learning_starts."),
        ("env=none", "agent=dqn needs an env"),
        ("agent=script", "needs agent.path=FILE"),
        ("agent=rllib callbacks=mine.Mine", "takes no callbacks"),
        ("env=gym", "env.id needs a value"),
        ("train.steps=0", "train.steps=0: must be greater than or equal to 1."),
        ("train.steps=true", "must be a number"),
        ("train.steps=10,000", "Write numbers without commas."),
        ("agent.lr=-1", "agent.lr=-1: must be greater than 0."),
        ("agent.lr=nan", "finite"),
        ("agent.lr=[[5,1],[2,1]]", "steps must rise"),
        ("agent.gamma=1.5", "less than or equal to 1"),
        ("budget.memory=4", "add a unit"),
        ("budget.gpus=2", "less than or equal to 1"),
        ("env.pip=[--index-url]", "a requirement"),
        ("env=carla train.envs=2", "one world"),
        ("GiB", "not of the form key=value"),
        ("seed=${nowhere}", "nowhere"),
        ("env.kwargs.a=" + "[" * 99, "levels of brackets"),
        ("run.name=" + "x" * 9000, "8192 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_override_gets_one_plain_message(overrides, message):
    with pytest.raises(Refused, match=re.escape(message)) as refusal:
        compose(overrides.split())
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("text", ["007", "true", "my runs (old)", "läufe, [a]", "C:\\runs\\", "it's"])
def test_a_path_stays_as_it_was_typed(text):
    assert compose([f"run.root={text}"]).run.root == text


def test_numbers_may_be_typed_as_people_do():
    config = compose(["train.steps=1e5", "replay.capacity=50_000", "budget.memory=1.5 GiB", "env.kwargs.a=3"])
    assert config.train.steps == 100_000
    assert config.capacity == 50_000
    assert config.budget.memory == 3 * 2**29
    assert config.env.kwargs["a"] == 3


def test_config_files_saved_on_windows_give_the_same_config(tmp_path, monkeypatch):
    clean = compose([])
    for path in shutil.copytree(CONF_DIR, tmp_path / "conf").rglob("*.yaml"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(assets, "CONF_DIR", tmp_path / "conf")
    assert compose([]) == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_frozen_config_saved_on_windows_is_the_same(encoding):
    config = compose(["run.name=été"])
    assert frozen.parse(frozen.dump(config).decode().replace("\n", "\r\n").encode(encoding)) == config


@pytest.mark.parametrize(
    "content", [b"a: &a [1]\nb: [*a, *a]", b"[" * 5000, b"#" * 2**21, b"a:\n\tb: 1", b"\xff"], ids=len
)
def test_a_hostile_frozen_config_is_refused(content):
    with pytest.raises(Refused):
        frozen.parse(content)


def test_a_resumed_run_may_change_only_what_leaves_its_result_alone():
    config = compose([])
    amended = amend(config, ["train.steps=99999", "budget=small", "runtime=local", "seed=0"])
    assert amended.train.steps == 99999
    assert amended.budget.memory == 2**31
    assert amended.runtime.kind == "local"
    for change in ("agent.lr=0.1", "seed=1", "replay.capacity=7", "train.threads=2", "env.kwargs.size=32"):
        with pytest.raises(Refused, match=f"changes {change.partition('=')[0]} from"):
            amend(config, [change])


def test_a_schedule_is_straight_between_its_points_and_flat_outside():
    schedule = [(10, 1.0), (20, 0.0), (40, 1.0)]
    assert [value_at(schedule, step) for step in (0, 15, 20, 30, 99)] == [1, 0.5, 0, 0.5, 1]


def test_atari_is_evaluated_for_whole_games_unless_the_command_says_otherwise():
    commands = [["env=atari"], ["eval.max_steps=5", "env=atari"], ["env=cartpole"]]
    assert [compose(command).eval.max_steps for command in commands] == [27_000, 5, None]
