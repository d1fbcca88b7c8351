import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from harness.envs.simulators.driving import controls

STUB = "harness.envs.driving:CarlaStub-v0"


def metres(policy, seed=0, **kwargs):
    env = gymnasium.make(STUB, **kwargs)
    total = 0.0
    done = False
    frame, _ = env.reset(seed=seed)
    while not done:
        frame, reward, terminated, truncated, _ = env.step(policy(frame))
        total += reward
        done = terminated or truncated
    return total


@pytest.mark.parametrize("kwargs", [{"size": 16}, {"size": 300, "noise": 0.1}, {"continuous": True}])
def test_the_stub_keeps_gymnasiums_contract(kwargs):
    env = gymnasium.make(STUB, **kwargs).unwrapped
    check_env(env, skip_render_check=True)
    size = kwargs.get("size", 64)
    assert env.reset(seed=1)[0].shape == (size, size, 3)
    assert not np.array_equal(env.reset(seed=1)[0], env.reset(seed=2)[0])


def test_there_are_29_different_actions():
    assert len(set(controls.CHOICES)) == 29
    assert controls.action_space(False).n == 29


def test_steering_by_the_picture_goes_far_and_no_constant_action_does():
    def follow_the_lane(frame):
        (lane,) = np.nonzero((frame[42] == (70, 70, 76)).all(axis=1))
        return np.float32([0.4, (lane.mean() - 31.5) / 8 if len(lane) else 0])

    assert min(metres(follow_the_lane, seed, continuous=True) for seed in range(3)) > 200
    assert max(metres(lambda _: action) for action in range(29)) < 60  # noqa: B023
