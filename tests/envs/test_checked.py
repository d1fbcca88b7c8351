import re

import numpy as np
import pytest
from gymnasium import spaces

from harness.config.compose import compose
from harness.envs.checks.actions import ActionWriter
from harness.envs.checks.checked import CheckedEnv
from harness.envs.checks.observations import ObservationReader
from harness.errors import EnvFault, HarnessError


def play(env_id, *overrides):
    env = CheckedEnv(compose(["env=gym", f"env.id={env_id}", *overrides]).env)
    env.reset(0, None)
    return env.step(env.spec.actions.draw(1, np.random.default_rng(0))[0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("shapes:FourValues", "Return five: observation, reward, terminated, truncated, info"),
        ("shapes:FourValues env.kwargs.max_episode_steps=5", "Return five"),
        ("shapes:NoSeed", "Declare `reset(self, *, seed=None, options=None)`"),
        ("shapes:NoInfo", "return the pair (observation, info)"),
        ("shapes:Returning env.kwargs.observation=[1,2]", "has the shape (2,), and its space has (1,)"),
        ("shapes:Returning env.kwargs.observation=null", "no array of numbers"),
        ("shapes:Returning env.kwargs.reward=null", "the reward is None"),
        ("shapes:Returning env.kwargs.reward=1e300", "the reward is 1e+300"),
        ("shapes:Spaced env.kwargs.sees=text", "no fixed array shape"),
        ("shapes:Spaced env.kwargs.does=text", "is not supported"),
        ("shapes:Sign env.kwargs.colour=red", "Cannot make the env"),
        ("shapes:Path", "must be a subclass of gymnasium.Env"),
        ("nowhere:Env-v0", "set env.code=DIR"),
        ("CartPol-v1", "Did you mean"),
        ("CartPole-v1 env.wrappers=[no.Such]", "cannot find no.Such"),
        ("CartPole-v1 env.wrappers=[gymnasium.wrappers.ClipAction]", "does not fit"),
    ],
)
def test_a_broken_env_is_refused_with_the_cause_and_the_remedy(env, message):
    with pytest.raises(HarnessError, match=re.escape(message)):
        play(*env.split())


def test_wrappers_come_from_the_config_in_order():
    wrappers = "[{_target_: gymnasium.wrappers.ClipReward, max_reward: 0.5}, "
    wrappers += "gymnasium.wrappers.TimeAwareObservation]"
    outcome = play("CartPole-v1", f"env.wrappers={wrappers}")
    assert outcome.reward == 0.5
    assert outcome.observation["observation"].shape == (5,)


def test_lists_and_wider_types_become_the_declared_dtype_and_are_copied():
    reader = ObservationReader(
        spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Box(0, 1, (1,))])), compose([]).env
    )
    buffer = np.float32([0.5, 1])
    seen = reader.read({"a": buffer, "b": [0.25], "extra": "ignored"})
    buffer[:] = 0
    assert {name: (part.dtype, part.tolist()) for name, part in seen.items()} == {
        "observation['a']": (np.float32, [0.5, 1]),
        "observation['b'][0]": (np.float32, [0.25]),
    }


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Box(0, 1, (2, 2)), [[0, 0], [np.inf, 0]], "observation[1, 0] is inf"),
        (spaces.Box(0, 255, (1,), np.uint8), [0.5], "0.5, which its space's uint8 cannot hold"),
        (spaces.Discrete(3, start=1), 0, "is 0, which is outside its space"),
    ],
)
def test_a_value_that_would_be_learned_wrongly_is_named(space, value, message):
    with pytest.raises(EnvFault, match=re.escape(message)):
        ObservationReader(space, compose([]).env).read(value)


def test_actions_are_scaled_to_the_bounds_and_clipped():
    writer = ActionWriter(spaces.Box(np.float32([0, -4, -np.inf]), np.float32([10, 0, np.inf])))
    assert writer.write(np.float32([0, 3, 3])).tolist() == [5, 0, 3]
