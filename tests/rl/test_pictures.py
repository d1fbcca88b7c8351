"""Pictures reach a network alike whatever share of their range they fill, with their channels in place."""

import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from score_envs import Grid

from harness.config.compose import compose
from harness.envs.checks.actions import ActionWriter
from harness.envs.checks.observations import ObservationReader
from harness.envs.spec import Interface, Spec
from harness.errors import CannotMakeEnv, Refused
from harness.rl.features import Features
from harness.rl.policy import Actor
from harness.rl.scales import DIM_PICTURES
from harness.storage import policies
from tests.inprocess import Trainer

GRID = ["env=gym", "env.id=score_envs:Grid", "agent.conv=[[8,5,3]]", "agent.conv_hidden=16", "agent.gamma=0"]
PPO = ["agent=ppo", *GRID, "agent.lr=0.003", "agent.rollout_steps=128", "agent.epochs=4", "train.envs=8"]
DQN = ["agent=dqn", *GRID, "agent.lr=0.003", "agent.learning_starts=200", "agent.update_every_steps=2"]
# A byte cannot fill less than 1/255 of its range.
FILLS = [("uint8", 255, lit) for lit in (255, 25, 3, 1)]
FILLS += [("uint16", 65535, lit) for lit in (65535, 6553, 655, 65)]
FILLS += [("float32", 1, lit) for lit in (1, 0.1, 0.01, 0.001)]


def spec_of(space, *overrides):
    reader = ObservationReader(space, compose(["env=cartpole", *overrides]).env)
    return Spec(observation=reader.parts, actions=ActionWriter(spaces.Discrete(2)).spec)


def spots(shape, dtype, dark, lit):
    is_lit = np.random.default_rng(0).random((DIM_PICTURES, 1, *shape)) < 0.1
    return np.where(is_lit, lit, dark).astype(dtype), is_lit[:, 0]


@pytest.mark.parametrize(("dtype", "high", "lit"), FILLS)
def test_a_network_gets_the_same_input_whatever_share_of_its_range_a_picture_fills(dtype, high, lit):
    features = Features(spec_of(spaces.Box(0, high, (20, 20, 1), np.dtype(dtype).type)), 1, False)
    pictures, is_lit = spots((20, 20, 1), dtype, 0, lit)
    np.testing.assert_allclose(features({"observation": pictures}), is_lit, atol=1e-6)


@pytest.mark.parametrize(
    ("space", "dark", "lit"),
    [
        (spaces.Box(0, 65535, (20, 20, 1), np.uint16), 30000, 30065),
        (spaces.Box(0, 255, (20, 20, 1), np.uint8), 200, 203),
        (spaces.Box(0, np.inf, (20, 20, 1)), 5000, 5001),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), 0, 10),
    ],
    ids=["thermal", "washed out", "unbounded", "too small for an image"],
)
def test_a_narrow_band_anywhere_in_the_range_is_stretched_and_a_policy_keeps_that(space, dark, lit):
    pictures, is_lit = spots(space.shape, space.dtype, dark, lit)
    trained = Features(spec_of(space), 1, False)
    np.testing.assert_allclose(trained(pictures).reshape(is_lit.shape), is_lit, atol=1e-6)
    loaded = Features(spec_of(space), 1, False)
    loaded.fix_scales(trained.scale_weights())
    assert torch.equal(loaded(pictures[:1]), trained(pictures[:1]))


@pytest.mark.parametrize("setting", ["null", "bounds"], ids=["a stored run", "by its bounds"])
def test_bytes_can_keep_the_scale_of_their_bounds(setting):
    spec = spec_of(spaces.Box(0, 255, (20, 20, 1), np.uint8), f"env.picture_scale={setting}")
    pictures, _ = spots((20, 20, 1), np.uint8, 0, 1)
    assert Features(spec, 1, False)(pictures).max() == np.float32(1 / 255)


def test_pictures_that_fill_their_range_keep_their_weights_and_are_measured_no_more(tmp_path):
    driving = ["agent=dqn", "env=carla_stub", "env.kwargs.size=16", "agent.conv=[[4,4,4]]"]
    driving += ["agent.conv_hidden=8", "agent.learning_starts=20", "train.steps=100"]
    today = Trainer(tmp_path / "today", *driving).train()
    assert today.parts.agent.features.scales["observation"].is_fixed
    assert today.result == Trainer(tmp_path / "stored", *driving, "env.picture_scale=null").train().result


@pytest.mark.parametrize("compiled", ["true", "false"])
@pytest.mark.parametrize(
    ("agent", "kwargs"),
    [(PPO, "{dtype: uint8, high: 255, lit: 1}"), (DQN, "{dtype: uint16, high: 65535, lit: 655}")],
    ids=["ppo on bytes", "dqn on 16 bits"],
)
def test_a_dim_grid_is_learned_and_its_loaded_policy_plays_as_well(tmp_path, agent, kwargs, compiled):
    overrides = [*agent, f"env.kwargs={kwargs}", f"agent.compiled={compiled}", "train.steps=1536"]
    trainer = Trainer(tmp_path, *overrides).train()
    assert np.mean([trainer.parts.evaluator.play(seed, 10)[0] for seed in range(10)]) >= 9.5
    interface = Interface(**trainer.pool.description["interface"])
    actor = Actor(trainer.config, trainer.spec, interface, policies.latest(trainer.folder))
    env = Grid(**trainer.config.env.kwargs)
    assert sum(env.pay(actor.act(env.reset(seed=seed)[0])) for seed in range(100)) >= 95


@pytest.mark.parametrize("agent", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_resume_from_before_or_after_the_stretch_ends_with_the_same_weights(tmp_path, agent):
    overrides = [*agent, "train.steps=416", "checkpoint.every_steps=104", "checkpoint.keep=5"]
    unbroken = Trainer(tmp_path, *overrides).train()
    assert unbroken.parts.agent.features.scales["observation"].factor == 1
    weights = unbroken.result[0]
    for lost in (["416"], ["416", "312", "208"]):
        for step in lost:
            shutil.rmtree(tmp_path / "ckpt" / step)
        assert Trainer(tmp_path, *overrides).train().result[0] == weights


@pytest.mark.parametrize(
    ("shape", "setting", "seen"),
    [
        ((48, 19, 19), "auto", (19, 19, 48)),
        ((19, 19, 48), "auto", (19, 19, 48)),
        ((3, 60, 80), "auto", (60, 80, 3)),
        ((60, 80, 3), "auto", (60, 80, 3)),
        ((2, 48, 19, 19), "auto", (19, 19, 96)),
        ((20, 30, 40), "first", (30, 40, 20)),
        ((20, 30, 40), "last", (20, 30, 40)),
        ((48, 19, 19), "last", (48, 19, 19)),
        ((48, 19, 19), "null", (48, 19, 19)),
        ((19, 19, 48), "null", (19, 48, 19)),
    ],
)
def test_channels_are_found_by_the_shape_or_the_setting(shape, setting, seen):
    assert Features(spec_of(spaces.Box(0, 1, shape), f"env.channels={setting}"), 1, False).shape == seen


def test_channels_that_come_first_are_moved_and_not_only_reshaped():
    planes = np.random.default_rng(0).random((2, 1, 48, 19, 19), np.float32)
    features = Features(spec_of(spaces.Box(0, 1, (48, 19, 19))), 1, False)
    np.testing.assert_array_equal(features(planes), planes[:, 0].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("shape", [(20, 30, 40), (20, 20, 20)])
def test_a_shape_that_does_not_say_where_its_channels_are_is_refused(shape):
    with pytest.raises(Refused, match=r"Set env\.channels=first if it has 20"):
        Features(spec_of(spaces.Box(0, 1, shape)), 1, False)


@pytest.mark.parametrize(
    ("shape", "setting"),
    [((60, 80, 3), "env.channels=first"), ((4,), "env.channels=last"), ((4,), "env.picture_scale=bounds")],
)
def test_a_setting_that_no_picture_would_follow_is_refused(shape, setting):
    with pytest.raises(CannotMakeEnv, match=setting):
        spec_of(spaces.Box(0, 1, shape), setting)


@pytest.mark.parametrize(
    "space", [spaces.Box(-1, 1, (3,)), spaces.Discrete(4), spaces.Box(0, 255, (16, 16, 3), np.uint8)], ids=str
)
def test_features_take_a_bare_array_with_or_without_its_stack_axis(space):
    space.seed(0)
    rows = np.array([space.sample() for _ in range(5)])
    features = Features(spec_of(space), 1, False)
    expected = features({"observation": rows[:, None]})
    assert torch.equal(features(rows), expected)
    assert torch.equal(features(rows[:, None]), expected)


def test_features_say_what_they_take_when_an_array_does_not_fit():
    with pytest.raises(Refused, match=r"shape \(5, 3\).*\{'observation': \(rows, 4, 3\)\}"):
        Features(spec_of(spaces.Box(-1, 1, (3,))), 4, False)(np.zeros((5, 3)))
