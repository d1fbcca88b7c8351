import gymnasium
import numpy as np
import pytest

from harness.config.compose import compose
from harness.envs.checks.checked import CheckedEnv
from harness.errors import Refused
from tests.envs.carla.support import FAKE, ON_THE_STRAIGHT


def test_it_gives_the_stubs_reward_and_the_newest_frame_as_rgb(served):
    env = CheckedEnv(compose([*served, f"env.kwargs.hero.spawn_points=['{ON_THE_STRAIGHT}']"]).env)
    env.reset(0, None)
    outcomes = [env.step(np.int64(action)) for action in [21] * 2 + [26] * 5]
    env.close()
    assert [outcome.reward for outcome in outcomes] == [1, 1, 1, 1, 0, 0, 0]
    assert [outcome.terminated for outcome in outcomes] == [False] * 6 + [True]
    assert outcomes[0].observation["observation"][0, 0].tolist() == [3, 2, 12]


def test_it_has_four_frames_and_a_time_limit_and_an_experiment_has_neither(served):
    ours = compose(served).env
    theirs = compose([*served, "env.kwargs.experiment=tests.envs.carla.support:Watcher"]).env
    assert ours.frame_stack == 4
    assert CheckedEnv(ours).time_limit == 300
    assert theirs.frame_stack == 1
    assert CheckedEnv(theirs).time_limit is None


def test_an_experiment_that_is_still_to_be_named_is_asked_for():
    with pytest.raises(Refused, match=r"env\.kwargs\.experiment needs a value"):
        compose(["env=carla", "env.kwargs.experiment=???"])


def test_an_idle_car_ends_its_episode_after_thirty_steps(make):
    env = make(experiment=None)
    env.reset(seed=0)
    assert [env.step(0)[2] for _ in range(30)] == [False] * 29 + [True]


def test_the_kwargs_of_a_stored_run_still_make_it_and_it_takes_traffic(address):
    stored = {"address": address, "town": "Town10HD_Opt", "size": 32, "continuous": True}
    env = gymnasium.make("harness.envs.driving:Carla-v0", **stored, background_activity={"n_vehicles": 2})
    picture, _ = env.reset(seed=0)
    assert picture.shape == (32, 32, 3)
    assert env.action_space.shape == (2,)
    assert env.unwrapped.core.world._town == "Town10HD_Opt"
    assert len(env.unwrapped.core.world._bodies()) == 3
    env.close()


@pytest.mark.docker
def test_a_server_runs_under_its_own_cap_and_is_replaced_when_it_leaks_past_it(new_run, engine):
    server = [
        f"env.server.image={engine.image_id}",
        "env.server.gpus=0",
        "env.server.memory=160MiB",
        "env.server.evaluation=false",
        f"env.server.command=[/opt/venv/bin/python,'{FAKE}/server.py','200','{{port}}']",
        f"env.data='{FAKE}'",
    ]
    run = new_run(
        "env=carla", f"env.code={FAKE}", *server, "train.steps=600", "budget.memory=1500MiB", "runtime=docker"
    )
    run.start().until(lambda: run.events("start"), timeout_s=500)  # It first builds an image with carla.
    caps = sorted(container.attrs["HostConfig"]["Memory"] // 2**20 for container in run.containers())
    assert run.wait() == 0, run.output
    assert caps == [160, 256, 1084]
    assert {event["role"] for event in run.events("oom", "crash", "hang")} == {"server"}
    assert run.events("oom")[0]["cap_bytes"] == 160 * 2**20
    assert run.record["restarts"] == 0
    assert run.record["exact"] is False
    assert run.containers() == []
