"""Turns a simulation's timesteps into one episode's observations and rewards."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.envs.simulators.energyplus import clock
from harness.envs.simulators.energyplus.child import Day
from harness.envs.simulators.energyplus.periods import Period
from harness.envs.simulators.energyplus.settings import Settings
from harness.errors import CannotMakeEnv, EnvFault

Values = dict[str, float]
DAY_NUMBERS = len(Day._fields)
MINUTES_A_DAY = 24 * 60


class Episode:
    def __init__(
        self, settings: Settings, period: Period, reward: Callable[[Values], Any], timesteps_an_hour: int
    ) -> None:
        self._meters = list(settings.meters)
        self._read = [*settings.variables, *settings.meters]
        self._observed = [*self._read, *settings.clock]
        self._period = period
        self._reward_of = reward
        self._timesteps_an_hour = timesteps_an_hour
        self._times: deque[Values] = deque()  # of the rest of the day
        self._days = 0
        self._is_last_day = False

        timestep_minutes = 60 // timesteps_an_hour
        step_minutes = settings.step_minutes or timestep_minutes
        if step_minutes % timestep_minutes or MINUTES_A_DAY % step_minutes:
            raise CannotMakeEnv(
                f"env.kwargs.step_minutes={step_minutes} must be a multiple of the building's timestep of "
                f"{timestep_minutes} minutes, and divide a day."
            )
        if step_minutes == MINUTES_A_DAY * period.days:
            raise CannotMakeEnv("An episode needs two steps, since the first only gives an observation.")
        self.pace = {
            "timesteps_a_step": step_minutes // timestep_minutes,
            "timesteps_a_day": 24 * timesteps_an_hour,
        }

    @property
    def is_over(self) -> bool:
        return self._is_last_day and not self._times

    def read(self, numbers: list[float], actions: Values) -> tuple[np.ndarray, float, Values]:
        """Returns a step's observation, reward and info. A step without `actions` gets no reward."""
        if not self._times:
            self._begin_day(Day(*numbers[:DAY_NUMBERS]))
        reward = 0.0
        sums = dict.fromkeys(self._meters, 0.0)
        width = len(self._read)
        for start in range(DAY_NUMBERS, len(numbers), width):
            values = self._times.popleft()
            values.update(zip(self._read, numbers[start : start + width], strict=True))
            for name in self._meters:
                sums[name] += values[name]
            if actions:
                reward += self._reward(values | actions, sums)
        info = values | sums
        return np.array([info[name] for name in self._observed], np.float32), reward, info

    def _begin_day(self, day: Day) -> None:
        self._times.extend(clock.times_of(day, self._timesteps_an_hour))
        self._days += 1
        # A weather file may skip leap days, so the date decides, and the count only tells the year.
        last = self._period.last
        is_last_year = self._period.days - self._days < 365
        self._is_last_day = is_last_year and (day.month, day.day_of_month) == (last.month, last.day)

    def _reward(self, values: Values, sums: Values) -> float:
        """Returns a timestep's reward, and adds the reward function's other figures to `sums`."""
        returned = self._reward_of(values)
        try:
            reward, figures = returned if isinstance(returned, tuple) else (returned, {})
            for name, figure in figures.items():
                if name in values:
                    raise EnvFault(f"env.kwargs.reward gives a figure named {name}, and that name is taken.")
                sums[name] = sums.get(name, 0.0) + float(figure)
            return float(reward)
        except (AttributeError, TypeError, ValueError) as error:
            raise EnvFault(
                f"env.kwargs.reward returned {returned!r:.200}. Return a number, or a number and a dict "
                "of numbers."
            ) from error
