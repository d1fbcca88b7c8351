"""The env of `env=energyplus`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from harness.envs.simulators import arguments
from harness.envs.simulators.energyplus import child, engine, handles, holidays, office, periods, settings
from harness.envs.simulators.energyplus.building import Building
from harness.envs.simulators.energyplus.clock import OBSERVED
from harness.envs.simulators.energyplus.episode import Episode, Values
from harness.envs.simulators.energyplus.periods import Period
from harness.errors import CannotMakeEnv


class EnergyPlus(gymnasium.Env[np.ndarray, np.ndarray]):
    """A building, from a day that the seed chooses. conf/env/energyplus.yaml explains the arguments.

    An observation has the variables, then the meters, then the clock. An action has each actuator's value.
    """

    FUNCTION_ARGUMENTS = ("reward",)

    def __init__(
        self,
        *,
        building: str | Path | None = None,
        weather: str | Path | None = None,
        schedule_files: Sequence[str | Path] | str = (),
        variables: Mapping[str, Sequence[str]] | None = None,
        meters: Mapping[str, str] | None = None,
        clock: Sequence[str] = OBSERVED,
        actuators: Mapping[str, Mapping[str, Any]] | None = None,
        reward: Any = None,
        run_period: Sequence[str] | None = None,
        episode_days: int | None = 7,
        step_minutes: int | None = 60,
    ) -> None:
        task = _task(
            building=building,
            weather=weather,
            variables=variables,
            meters=meters,
            actuators=actuators,
            reward=reward,
        )
        self._settings = settings.checked(
            variables=task.get("variables", {}),
            meters=task.get("meters", {}),
            actuators=task["actuators"],
            clock=clock,
            run_period=run_period,
            episode_days=episode_days,
            step_minutes=step_minutes,
        )
        self._reward = arguments.function("reward", task["reward"])
        self._weather = arguments.file("weather", task["weather"], engine.examples("weather"))
        if isinstance(schedule_files, str):
            schedule_files = [schedule_files]
        self._building = Building(
            arguments.file("building", task["building"], engine.examples("model")),
            [arguments.file("schedule_files", each) for each in schedule_files],
        )
        whole = self._building.run_period
        if self._settings.run_period:
            whole = periods.chosen(self._settings.run_period, whole)
        self._periods = periods.episodes(whole, self._settings.episode_days)
        self._engine = engine.Engine()
        self._episode: Episode | None = None
        self._calendars: dict[int, holidays.Calendar] = {}  # by year

        size = len(self._settings.variables) + len(self._settings.meters) + len(self._settings.clock)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        low, high = np.array([each.range for each in self._settings.actuators.values()], np.float32).T
        self.action_space = gymnasium.spaces.Box(low, high)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, Values]:
        """Simulates the first step under the building's own controls, to have something to observe."""
        if options:
            raise CannotMakeEnv("env=energyplus takes no env.reset_options.")
        super().reset(seed=seed)
        self._episode = None
        period = self._periods[self.np_random.integers(len(self._periods))]
        try:
            write = partial(self._building.write, period=period, calendar=self._calendar(period))
            given = self._engine.begin(write, self._weather, handles.wanted(self._settings))
            plan = handles.checked(self._settings, given, partial(self._survey, period))
            episode = Episode(self._settings, period, self._reward, given["timesteps_an_hour"])
        except Exception:
            self.close()
            raise
        observation, _, info = episode.read(self._engine.ask(child.JSON, plan | episode.pace), {})
        self._episode = episode
        return observation, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Values]:
        episode = self._episode
        if episode is None:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset() first.")
        self._episode = None  # No episode goes on after an error.
        actions = {}
        for (name, actuator), asked in zip(
            self._settings.actuators.items(), np.ravel(action).tolist(), strict=True
        ):
            low, high = actuator.range
            actions[name] = min(max(asked, low), high)
        numbers = self._engine.ask(child.NUMBERS, [actions[name] for name, _, _ in self._settings.targets])
        observation, reward, info = episode.read(numbers, actions)
        if episode.is_over:
            self._engine.stop()
        else:
            self._episode = episode
        return observation, reward, False, episode.is_over, info  # Only its time can run out.

    def close(self) -> None:
        self._episode = None
        self._engine.close()

    def get_state(self) -> None:
        """Says that nothing outlives an episode."""

    def set_state(self, state: None) -> None:
        """Does nothing, as `get_state` gives nothing."""

    def _calendar(self, period: Period) -> holidays.Calendar | None:
        """Returns None for a period within one year, in which EnergyPlus needs no help."""
        if period.first.year == period.last.year:
            return None
        for year in range(period.first.year, period.last.year + 1):
            if year not in self._calendars:
                write = partial(self._building.write, period=holidays.day_in(year, period))
                self._engine.begin(write, self._weather, {"variables": [], "meters": [], "actuators": []})
                self._calendars[year] = holidays.of_year(year, self._engine.stop(".eio"))
        return holidays.joined(period, self._calendars)

    def _survey(self, period: Period, name: str) -> tuple[dict[str, Any], str]:
        """Simulates with every key of a variable, and has EnergyPlus list all variables."""
        write = partial(self._building.write, period=period, lists_variables=True)
        wanted = {"variables": [(name, "*")], "meters": [], "actuators": []}
        given = self._engine.begin(write, self._weather, wanted)
        return given, self._engine.stop(".rdd")


def _task(**given: Any) -> dict[str, Any]:
    """Returns the arguments that were given. Without a building, the small office's fill the gaps."""
    task = {name: value for name, value in given.items() if value is not None}
    if "building" not in task:
        return office.TASK | task
    missing = [f"env.kwargs.{name}" for name in ("weather", "actuators", "reward") if name not in task]
    if missing:
        raise CannotMakeEnv(f"With env.kwargs.building, also give {', '.join(missing)}.")
    return task
