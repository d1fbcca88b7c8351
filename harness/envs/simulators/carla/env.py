"""A Gymnasium env that plays an experiment class on CARLA's client."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium

from harness.envs.making import old_gym
from harness.envs.simulators import arguments
from harness.envs.simulators.carla import scene
from harness.envs.simulators.carla.core import Core
from harness.envs.simulators.carla.lane_keeping import LaneKeeping
from harness.errors import CannotMakeEnv, EnvFault

DEFAULT_ADDRESS = "127.0.0.1:2000"
METHODS = (
    "reset",
    "get_action_space",
    "get_observation_space",
    "compute_action",
    "get_observation",
    "get_done_status",
    "compute_reward",
)


class Carla(gymnasium.Env[Any, Any]):
    """Plays the user's `experiment`, or else lane keeping. conf/env/carla.yaml explains the arguments."""

    def __init__(
        self,
        *,
        address: str | None = None,
        experiment: object = None,
        hero: Mapping[str, Any] | None = None,
        background_activity: Mapping[str, Any] | None = None,
        town: str | None = None,
        weather: object = None,
        config: Mapping[str, Any] | None = None,
        timestep: float = 0.05,
        ticks_per_step: int | None = None,
        enable_map_assets: bool = True,
        timeout_s: float = 30,
        size: int | None = None,
        continuous: bool | None = None,
    ) -> None:
        given = scene.experiment_config(config, hero, background_activity, town, weather)
        self.core = Core(timestep, timeout_s, enable_map_assets)
        self.experiment: Any
        if experiment is None:
            _refuse_given("is for an experiment class, and env.kwargs.experiment names none", config=config)
            self.experiment = LaneKeeping(given, self.core, size, continuous)
        else:
            _refuse_given(
                "is for lane keeping, and not for your experiment", size=size, continuous=continuous
            )
            self.experiment = _experiment_class(experiment)(scene.merged({}, given))
        if ticks_per_step is None:
            ticks_per_step = LaneKeeping.TICKS_PER_STEP if experiment is None else 1
        self._ticks_per_step = scene.whole_number("ticks_per_step", ticks_per_step, least=1)

        self.observation_space = self.experiment.get_observation_space()
        self.action_space = self.experiment.get_action_space()
        old_gym.convert_spaces(self)
        if hasattr(self.experiment, "get_state") and hasattr(self.experiment, "set_state"):
            self.get_state = self.experiment.get_state
            self.set_state = self.experiment.set_state
        self._observation: Any = None

        # A class may have filled in defaults of its own.
        own = getattr(self.experiment, "config", None)
        if isinstance(own, Mapping):
            given = scene.merged(given, own)
        wanted = scene.read(given, self.core.timestep_s)
        self.core.start(address or os.environ.get("HARNESS_SERVER") or DEFAULT_ADDRESS, wanted)

    @property
    def holder_of_state(self) -> Any:
        """Gives the object in which the harness looks for state that outlives an episode."""
        return self.experiment

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise CannotMakeEnv("env=carla takes no env.reset_options. Use env.kwargs.config.")
        super().reset(seed=seed)
        sensor_data = self.core.reset(self.np_random)
        self.experiment.reset()
        return self._observe(sensor_data)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        sensor_data = self.core.step(self.experiment.compute_action(action), self._ticks_per_step)
        if sensor_data is None:
            return self._observation, 0.0, True, False, {"hero_lost": True}
        observation, info = self._observe(sensor_data)
        # In this order, since a reward often reads what the end's check has noted.
        is_done = self.experiment.get_done_status(observation, self.core)
        reward = self.experiment.compute_reward(observation, self.core)
        return observation, reward, bool(is_done), False, info

    def close(self) -> None:
        self.core.close()

    def _observe(self, sensor_data: dict[str, tuple[int, Any]]) -> tuple[Any, dict[str, Any]]:
        result = self.experiment.get_observation(sensor_data)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[1], dict | None)):
            raise EnvFault(
                f"{type(self.experiment).__name__}.get_observation() must return the pair (observation, "
                f"info), in which info is a dict. It returned a {type(result).__name__}."
            )
        self._observation = result[0]
        return result[0], result[1] or {}


def _experiment_class(given: object) -> Any:
    kind = arguments.function("experiment", given)
    missing = [name for name in METHODS if not hasattr(kind, name)]
    if missing:
        raise CannotMakeEnv(f"env.kwargs.experiment names {given}, which has no {', '.join(missing)}.")
    return kind


def _refuse_given(reason: str, **values: object) -> None:
    for name, value in values.items():
        if value is not None and value != {}:
            raise CannotMakeEnv(f"env.kwargs.{name} {reason}.")
