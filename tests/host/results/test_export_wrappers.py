"""A policy does the work of Gymnasium's wrappers itself, so that it can play the raw env."""

import cv2
import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
import wrapped
from gymnasium import wrappers as gymnasiums

from harness.envs.wrapping import wrappers
from harness.errors import Refused
from harness.rl import export_check
from harness.rl.policy import Actor
from harness.rl.resizing import Resize
from harness.storage import policies
from harness.worker.roles import export
from tests.c_programs import require_no_warning
from tests.inprocess import Trainer

SMALL = ["agent=ppo", "env=gym", "agent.hidden=[16]", "agent.conv=[[4,4,4]]", "agent.conv_hidden=16"]
SMALL += ["agent.normalize_observations=false", "train.steps=30"]


def under(*names, package="gymnasium.wrappers"):
    return f"env.wrappers=[{', '.join(f'{{_target_: {package}.{name}}}' for name in names)}]"


def sees(kind):
    return ["env.id=wrapped:Random", f"env.kwargs={{sees: {kind}, max_episode_steps: 20}}"]


def in_vector(kind, *names):
    kwargs = f"env.kwargs.sees={kind}"
    vector = ["env.id=wrapped:RandomVector", "env.vector=true", "train.envs=2"]
    return [*vector, kwargs, under(*names, package="gymnasium.wrappers.vector")]


UNIT = "min_obs: -1.0, max_obs: 1.0"
CASES = {
    "normalize, reshape, rescale and clip actions": [
        *sees("vector"),
        under(
            "RescaleAction, min_action: -0.05, max_action: 0.1",
            "ClipAction",
            "NormalizeObservation",
            "ReshapeObservation, shape: {_tuple_: [3, 1]}",
            "NormalizeReward",
        ),
        "env.frame_stack=2",
    ],
    "doubles": [
        *sees("doubles"),
        under("NormalizeObservation", "StickyAction, repeat_action_probability: 0.5"),
    ],
    "discretize": [
        *sees("vector"),
        under(
            f"RescaleObservation, {UNIT}",
            "DiscretizeObservation, bins: [2,3,4]",
            "DiscretizeAction, bins: [3,5]",
        ),
    ],
    "discretize each": [
        *sees("vector"),
        under(
            "DiscretizeObservation, bins: 3, multidiscrete: true",
            "DiscretizeAction, bins: [4,3], multidiscrete: true",
            "FrameStackObservation, stack_size: 2",
        ),
    ],
    "picture": [
        *sees("picture"),
        under(
            "ResizeObservation, shape: {_tuple_: [17, 20]}",
            "GrayscaleObservation",
            "FrameStackObservation, stack_size: 3, padding_type: zero",
            "DtypeObservation, dtype: {_object_: 'numpy:float32'}",
        ),
    ],
    "delay, time and flatten": [
        *sees("nested"),
        under("DelayObservation, delay: 2", "TimeAwareObservation, normalize_time: true"),
        "env.frame_stack=2",
        "agent.recurrent=gru",
        "agent.recurrent_size=4",
    ],
    "filter": [
        *sees("with_text"),
        under("FilterObservation, filter_keys: [place, gear]", "TimeAwareObservation, flatten: false"),
        "env.leave_out=[gear]",
    ],
    "choice": [*sees("choice"), under("FrameStackObservation, stack_size: 2", "FlattenObservation")],
    "vector": in_vector("nested", "FlattenObservation", "NormalizeObservation", "ClipAction"),
    "inside a vector": ["env.id=wrapped:vector_of_wrapped", "env.vector=true", "train.envs=2"],
}


def played(path, *overrides):
    """Trains a little, and gives the policy for the raw env with episodes of the agent in the wrapped one."""
    trainer = Trainer(path, *SMALL, *overrides).train()
    policy = policies.latest(trainer.folder)
    pool = Trainer(path, *SMALL, *overrides).pool
    module, episodes = export.play_in_env(trainer.config, pool, policy, trainer.link)
    return trainer, policy, module, episodes


def with_onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def require_same(module, play, episodes):
    export_check.require_same(module, play, episodes, lambda: None)


@pytest.mark.parametrize("name", CASES)
def test_an_export_plays_the_raw_env_as_the_agent_plays_the_wrapped_one(tmp_path, name):
    trainer, policy, module, episodes = played(tmp_path / "run", *CASES[name])
    assert module.wrappers.carried
    assert len({str(step.action) for episode in episodes for step in episode}) > 1
    path = tmp_path / "policy.onnx"
    require_same(module, export.write(module, "onnx", path, trainer.config, policy), episodes[:3])
    require_same(module, with_onnx_runtime(path), episodes)
    require_same(module, export.write(module, "c", tmp_path / "policy.c", trainer.config, policy), episodes)
    require_no_warning(tmp_path / "policy.c")


@pytest.mark.parametrize("name", ["picture", "delay, time and flatten"])
def test_an_rl_module_holds_the_wrappers_too(tmp_path, name):
    trainer, policy, module, episodes = played(tmp_path / "run", *CASES[name])
    require_same(module, export.write(module, "rlmodule", tmp_path / "m", trainer.config, policy), episodes)


def test_a_loaded_policy_remembers_for_its_wrappers_until_it_is_reset(tmp_path):
    stacked = under(
        "FrameStackObservation, stack_size: 3", "TimeAwareObservation", "DiscretizeAction, bins: 5"
    )
    trainer, policy, module, episodes = played(tmp_path, *sees("vector"), stacked)
    actor = Actor(trainer.config, trainer.spec, module.interface, policy)
    for episode in episodes[:3]:
        actor.reset()
        for step in episode:
            np.testing.assert_array_equal(actor.act(step.raw[0]), step.action[0])
    with pytest.raises(ValueError, match=r"does the work of FrameStackObservation.*wrapped=True"):
        actor.act(np.zeros(10))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["env.id=wrapped:with_lambda"], "TransformObservation changes observations with a function"),
        ([under("Mirror", package="wrapped")], "Mirror changes observations or actions with code"),
        ([under("MaxAndSkipObservation")], "MaxAndSkipObservation takes several steps"),
        ([under("MirrorInStep", package="wrapped")], "would not see.*what MirrorInStep does"),
        ([under("Contrary", package="wrapped")], "would not play.*what Contrary does"),
        ([under("Twice", package="wrapped")], "one step for each.*what Twice does"),
        ([under("NormalizeObservation"), "env.carry_state=false"], "holds no statistics"),
    ],
)
def test_a_wrapper_that_cannot_be_carried_is_refused_by_name(tmp_path, overrides, words):
    with pytest.raises(Refused, match=f"{words}.*--wrapped"):
        _, _, module, episodes = played(tmp_path, "env.id=score_envs:Sign", *overrides)
        require_same(module, export_check.in_torch(module), episodes)


def test_a_users_wrapper_that_changes_only_rewards_is_no_obstacle(tmp_path):
    _, _, module, episodes = played(tmp_path, "env.id=score_envs:Sign", under("Bonus", package="wrapped"))
    assert module.wrappers.unknown == ["Bonus"]
    require_same(module, export_check.in_torch(module), episodes)


@pytest.mark.parametrize("kind", ["onnx", "c"])
def test_it_is_the_written_file_that_is_checked(tmp_path, kind):
    overrides = ["agent=custom", "agent.target=wrapped:Alternating", "env=gym", "env.id=score_envs:Sign"]
    trainer = Trainer(tmp_path / "run", *overrides, "train.steps=10").train()
    policy = policies.latest(trainer.folder)
    pool = Trainer(tmp_path / "run", *overrides).pool
    module, episodes = export.play_in_env(trainer.config, pool, policy, trainer.link)
    require_same(module, export_check.in_torch(module), episodes)
    with pytest.raises(Refused, match="keep nothing between calls"):
        require_same(
            module, export.write(module, kind, tmp_path / f"a.{kind}", trainer.config, policy), episodes
        )


@pytest.mark.parametrize("name", ["nested", "picture"])
def test_without_an_env_an_export_is_checked_on_random_observations(tmp_path, name):
    trainer, _, module, _ = played(tmp_path, *sees(name), "env.frame_stack=2")
    episodes = export_check.play_drawn(module, trainer.parts.agent)
    require_same(module, export_check.in_torch(module), episodes)
    for parameter in module.parameters():
        parameter.data.mul_(1.5)
    with pytest.raises(Refused, match="would not play as it does"):
        require_same(module, export_check.in_torch(module), episodes)


def test_resizing_gives_opencvs_bytes():
    generator = np.random.default_rng(0)
    sizes = [
        ((210, 160, 3), (84, 84)),
        ((64, 64, 3), (32, 32)),
        ((96, 96, 1), (32, 24)),
        ((7, 7, 3), (56, 56)),
    ]
    sizes += [((*generator.integers(4, 70, 2), 3), generator.integers(4, 70, 2)) for _ in range(40)]
    for before, after in sizes:
        picture = generator.integers(256, size=before, dtype=np.uint8)
        expected = cv2.resize(picture, tuple(after[::-1]), interpolation=cv2.INTER_AREA)
        found = Resize(tuple(map(int, before)), tuple(map(int, after)))(torch.tensor(picture)[None].float())
        errors = np.abs(found.numpy().reshape(expected.shape) - expected)
        assert errors.max() <= 1, (before, after)
        assert errors.mean() <= export_check.MOST_RESIZED_SHARE, (before, after)


@pytest.mark.parametrize("package", [gymnasiums, gymnasiums.vector], ids=["plain", "vector"])
def test_each_of_gymnasiums_wrappers_is_carried_harmless_or_refused(package):
    known = {
        *wrappers.OBSERVATION_WRAPPERS,
        *wrappers.ACTION_WRAPPERS,
        *wrappers.HARMLESS,
        *wrappers.OBSTACLES,
    }
    by_their_inner_wrapper = {"VectorizeTransformAction", "VectorizeTransformObservation"}
    assert set(package.__all__) - known - by_their_inner_wrapper - {"vector"} == set()


def test_an_atari_game_begins_at_its_preprocessing(tmp_path):
    trainer = Trainer(tmp_path, "agent=ppo", "env=atari", "agent.conv=[[2,8,8]]", "train.steps=2").train()
    policy = policies.latest(trainer.folder)
    module, episodes = export.play_in_env(trainer.config, trainer.parts.evaluator._pool, policy, trainer.link)
    assert module.wrappers.part_of_env == "AtariPreprocessing"
    assert episodes[0][0].raw[0].shape == (84, 84)
    require_same(module, export_check.in_torch(module), episodes)


@pytest.mark.parametrize(
    ("make", "obstacle"),
    [
        (wrapped.Sign, None),
        (lambda: gymnasium.make("CartPole-v1"), None),
        (wrapped.normalized_offset, "NormalizeObservation is out of reach inside AsyncVectorEnv"),
    ],
)
def test_wrappers_in_another_process_are_found(make, obstacle):
    vector = gymnasium.vector.AsyncVectorEnv([make])
    found = wrappers.describe(vector, {"observation": []})
    vector.close()
    assert found.obstacle == obstacle
