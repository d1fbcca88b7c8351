"""Classes as people write them for CARLA's RLlib example, in the harness's own loop."""

import random

import gymnasium
import numpy as np
import pytest

from harness.config.compose import compose
from harness.envs.lasting import shared
from tests import restarts
from tests.envs.carla.support import AHEAD, Watcher, carla

RUN = ["agent=dqn", "agent.learning_starts=100", "eval.every_steps=0", "env.sidecar=false"]


class WithDefaults(Watcher):
    def __init__(self, config):
        self.given = config
        own = {"town": "Town05_Opt", "weather": carla.WeatherParameters.WetNoon}
        self.config = (
            own | config | {"hero": {"sensors": {"place": {"type": "sensor.other.gnss"}}, "mood": 1}}
        )


class OldStyle(Watcher):
    """Has the old gym's spaces, draws from `random`, keeps CARLA's objects, and counts its episodes."""

    def __init__(self, config):
        super().__init__(config)
        self.episodes = 0
        self.last_action = None

    def reset(self):
        self.episodes += 1
        self.steps_left = random.randint(5, 15)
        self.last_location = None

    def get_action_space(self):
        import gym

        return gym.spaces.Discrete(2)

    def get_observation_space(self):
        import gym

        return gym.spaces.Box(0.0, 255.0, (16, 16, 3), np.uint8)

    def compute_action(self, action):
        self.last_action = carla.VehicleControl(throttle=float(action))
        return self.last_action

    def get_observation(self, sensor_data):
        return sensor_data["above"][1], {}

    def get_done_status(self, observation, core):
        self.steps_left -= 1
        return self.steps_left == 0

    def compute_reward(self, observation, core):
        self.last_location = core.hero.get_location()
        return self.episodes + core.hero.get_velocity().length()


class WithState(OldStyle):
    def __init__(self, config):
        super().__init__(config)
        self.counter = iter(range(1000))  # No search could carry this.

    def reset(self):
        super().reset()
        self.episodes = next(self.counter)

    def get_state(self):
        return 1000 - self.counter.__length_hint__()

    def set_state(self, state):
        self.counter = iter(range(state, 1000))


def test_the_constructor_gets_what_was_set_as_one_dict_and_the_classs_own_defaults_are_obeyed(make):
    env = make(
        experiment=WithDefaults, hero={"blueprint": "*tt"}, config={"others": {"a": 1}, "hero": {"b": 2}}
    )
    assert env.experiment.given == {"others": {"a": 1}, "hero": {"b": 2, "blueprint": "*tt"}}
    assert env.reset(seed=0)[1].keys() == {"place"}
    assert env.core.world._town == "Town05_Opt"
    assert env.core.world._weather == carla.WeatherParameters.WetNoon
    assert env.core.hero.type_id == "vehicle.audi.tt"


def test_a_step_calls_the_methods_in_the_examples_order(make):
    calls = []

    class Noting(Watcher):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    env = make(experiment=Noting)
    calls.clear()
    env.reset(seed=0)
    assert env.step(AHEAD)[1] == pytest.approx(10)
    assert calls[:2] == ["reset", "get_observation"]
    assert calls[2:] == ["compute_action", "get_observation", "get_done_status", "compute_reward"]


def test_the_old_gyms_spaces_become_gymnasiums(make):
    env = make(experiment=OldStyle)
    assert env.action_space == gymnasium.spaces.Discrete(2)
    assert env.observation_space == gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)


@pytest.mark.parametrize("kind", [OldStyle, WithState])
def test_a_killed_run_goes_on_exactly_with_what_the_class_remembers(served, tmp_path, kind):
    overrides = [
        *served,
        *RUN,
        f"env.kwargs.experiment={__name__}:{kind.__name__}",
        "env.kwargs.hero.sensors.above={type:sensor.birdview,size:16}",
        "env.kwargs.background_activity={n_vehicles:3,n_walkers:2}",
        "checkpoint.every_steps=100",
    ]
    unbroken = restarts.unbroken(tmp_path / "unbroken", overrides)
    killed = restarts.restarted(tmp_path / "killed", overrides, 150, "kill")
    assert killed.result == unbroken.result
    assert killed.sent("inexact") == []


def test_no_trial_of_a_global_takes_the_servers_world_from_the_run(served, make):
    env = make()
    env.reset(seed=0)
    config = compose([*served, "env.kwargs.experiment=tests.envs.carla.support:Watcher"])
    assert shared.harmless(config, ["tests.envs.carla.support:STAND"]) == []
    assert env.step(AHEAD)[1] == pytest.approx(10)
