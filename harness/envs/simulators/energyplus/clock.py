"""The time in a simulation, as the building's schedules see it."""

import math

from harness.envs.simulators.energyplus.child import Day

OBSERVED = ("hour_sin", "hour_cos", "day_of_week", "is_workday", "is_holiday")  # by default
NAMES = (*OBSERVED, "hour", "day_of_year", "timestep_hours")
SATURDAY = 5


def times_of(day: Day, timesteps_an_hour: int) -> list[dict[str, float]]:
    """Returns the clock at the end of each of a day's timesteps.

    The hour runs on to 24, and to 25 in summer time, since EnergyPlus does not tell the next day's holiday.
    """
    day_of_week = (day.day_of_week - 2) % 7  # EnergyPlus has 1 for Sunday.
    is_holiday = day.holiday_index > 0
    today = {
        "day_of_week": day_of_week,
        "day_of_year": day.day_of_year,
        "is_workday": day_of_week < SATURDAY and not is_holiday,
        "is_holiday": is_holiday,
        "timestep_hours": 1 / timesteps_an_hour,
    }
    times = []
    for timestep in range(1, 24 * timesteps_an_hour + 1):
        hour = timestep / timesteps_an_hour + day.daylight_savings_time_indicator
        angle = math.tau * (hour % 24) / 24
        times.append({"hour": hour, "hour_sin": math.sin(angle), "hour_cos": math.cos(angle), **today})
    return times
