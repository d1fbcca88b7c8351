"""Envs train as they are written."""

import math
import re

import numpy as np
import pytest

from harness import api
from harness.config import frozen
from harness.config.compose import compose
from harness.config.mappings import typed
from harness.envs.host import EnvHost
from harness.errors import HarnessError
from tests.inprocess import Trainer
from tests.support import ENVS

LIDAR = ["env.id=styles:Lidar", "env.leave_out=mission"]


def hosted(*overrides):
    """Returns a host of the config as it is stored."""
    return EnvHost(frozen.parse(frozen.dump(compose(["env=gym", *overrides]))))


def made(*overrides, slot=0, host=0):
    own = hosted(*overrides)
    own.describe(slot, host)
    return own._envs[slot]


@pytest.mark.parametrize("name", ["Configured", "Configured-v0"])
def test_a_constructor_in_rllibs_style_gets_the_settings_and_its_place(name):
    env = made(
        f"env.id=styles:{name}",
        "env.kwargs={gain: 3, max_episode_steps: 4}",
        "train.runners=2",
        slot=4,
        host=1,
    ).env.unwrapped
    assert env.settings == {"gain": 3, "max_episode_steps": 4}
    assert env.place == (2, 4)


@pytest.mark.parametrize(
    ("kwargs", "config"), [("{}", None), ("{a: 1}", {"a": 1}), ("{config: {a: 1}, render_mode: x}", {"a": 1})]
)
def test_an_optional_config_is_filled_only_by_what_fits_nowhere_else(kwargs, config):
    assert made("env.id=styles:Optional", f"env.kwargs={kwargs}").env.config == config


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(2,2)", (2, 2)),
        ("(3,)", (3,)),
        ("[(1, (2, a)), '(3)', ()]", [(1, (2, "a")), "(3)", ()]),
        ("{low: -inf, high: inf}", {"low": -math.inf, "high": math.inf}),
        ("np.uint8", np.uint8),
        ("['np.uint8', snp.uint8, np.uint8.npy]", ["np.uint8", "snp.uint8", "np.uint8.npy"]),
        ("{_object_: 'math:sqrt'}", math.sqrt),
    ],
)
def test_tuples_infinities_and_types_reach_the_env_typed_or_from_python(text, value):
    for overrides in ([f"env.kwargs.x={text}"], typed({"env.kwargs.x": value, "env.code": None})):
        assert made("env.id=styles:Keeping", *overrides).env.given == {"x": value}


def test_every_reset_gets_its_own_copy_of_the_options():
    env = made("env.id=styles:Keeping", "env.reset_options.level=(1,2)")
    for seed in (0, 1):
        env.reset(seed, None)
        assert env.env.level == (1, 2)
    with pytest.raises(AttributeError, match=r"env\.reset_options\.NAME=VALUE"):
        made("env.id=styles:Keeping").reset(0, None)


@pytest.mark.parametrize(
    "clip", ["env.clip_observations={body.beams:[3,8]}", "env.clip_observations.body.beams=[3,8]"]
)
def test_parts_and_entries_are_left_out_and_clipped(clip):
    seen = made("env.id=styles:Lidar", "env.leave_out=[mission,body.speed.1]", clip).reset(0, None)
    beams, speed = seen.values()
    assert beams[[0, 2]].tolist() == [8, 3]
    assert abs(speed[0]) > 8
    assert speed[1] == 0


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (LIDAR[:1], "Set env.leave_out=[mission]"),
        (LIDAR, "set env.clip_observations={body.beams:LIMIT}"),
        ([LIDAR[0], "env.leave_out=[mission,body.sped]"], "parts are: mission, body, body.beams, body.speed"),
        ([LIDAR[0], "env.leave_out=[mission,body.speed.2]"], "names body.speed.2, which is no part"),
        ([LIDAR[0], "env.leave_out=[mission,body]"], "empty, but for what is left out"),
        ([*LIDAR, "env.clip_observations.beams=1"], "names beams, which is no Box"),
        ([*LIDAR, "env.clip_observations=[2,1]"], "with the lower first"),
        (["env.id=FrozenLake-v1", "env.clip_observations=1"], "no part has floats"),
        (["env.id=CartPole-v1", "env.one_hot=false"], "would do nothing"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_setting(overrides, words):
    with pytest.raises(HarnessError, match=re.escape(words)):
        made(*overrides).reset(0, None)


@pytest.mark.parametrize("name", ["Four", "Four-v0", "Five", "Five-v0", "Halfway"])
def test_an_env_of_the_old_gym_trains_and_resumes(tmp_path, name):
    common = [
        "agent=ppo",
        "agent.rollout_steps=20",
        "env=gym",
        f"env.id=old_style:{name}",
        "eval.every_steps=0",
    ]
    if "-" not in name:  # Only a registered id has a limit of its own.
        common.append("env.kwargs.max_episode_steps=7")
    whole = Trainer(tmp_path / "whole", *common, "train.steps=60").train()
    Trainer(tmp_path / "halves", *common, "train.steps=30").train()
    assert Trainer(tmp_path / "halves", *common, "train.steps=60").train().result == whole.result
    assert whole.result[1].endswith(b",7\n")


@pytest.mark.parametrize(
    ("slot", "host", "is_hinted"), [(0, 0, False), (1, 0, True), (0, 1, True), (2, 0, False)]
)
def test_only_a_copy_that_may_follow_another_is_told_of_it(slot, host, is_hinted):
    with pytest.raises(HarnessError) as raised:
        made("env.id=styles:Missing", "train.envs=2", slot=slot, host=host)
    assert ("first copy" in str(getattr(raised.value, "__notes__", ""))) == is_hinted


@pytest.mark.slow
def test_an_env_of_which_one_may_exist_gets_a_process_or_is_told_what_to_set(tmp_path):
    only = [
        "agent=ppo",
        "runtime=local",
        "env=gym",
        f"env.code={ENVS}",
        "env.id=styles:Only",
        f"run.root={tmp_path}",
    ]
    planned = api.plan([*only, "train.envs=2"])
    assert planned.config.env.isolate
    assert planned.warnings == []
    with pytest.raises(HarnessError, match=r"set train\.envs=1 train\.runners=0"):
        api.plan([*only, "train.envs=2", "env.isolate=true", f"env.kwargs.lock='{tmp_path}/lock'"])
