"""Gives an episode that crosses New Year its holidays and its summer time as plain dates.

EnergyPlus places a rule such as "3rd Monday in January" rightly only in a simulation's first year. So it is
asked about each year by itself.
"""

import re
from collections.abc import Mapping
from datetime import date, timedelta
from itertools import groupby, product
from typing import NamedTuple

from harness.envs.simulators.energyplus.periods import Period
from harness.errors import CannotMakeEnv

MonthDay = tuple[int, int]

SPECIAL_DAYS = re.compile(r"^Environment:Special Days,.*,(\w+),\w+,(\d+)/ ?(\d+), *(\d+)", re.MULTILINE)
SUMMER_TIME = re.compile(r"^Environment:Daylight Saving,Yes,\w+,(\d+)/ ?(\d+),(\d+)/ ?(\d+)", re.MULTILINE)
LEAP_DAY = (2, 29)


class Calendar(NamedTuple):
    special_days: dict[MonthDay, str]  # EnergyPlus's type of each, such as "Holiday"
    summer_time: tuple[MonthDay, MonthDay] | None  # its first and its last day

    def is_summer(self, day: MonthDay) -> bool:
        if not self.summer_time:
            return False
        first, last = self.summer_time
        if first <= last:
            return first <= day <= last
        return day >= first or day <= last


def day_in(year: int, period: Period) -> Period:
    """Returns a day of that year which the weather file has, since the period passes it."""
    day = date(year, 12, 31) if year == period.first.year else date(year, 1, 1)
    return Period(day, day)


def of_year(year: int, report: str) -> Calendar:
    """Returns the calendar that EnergyPlus has written into the .eio file of a simulation in that year."""
    _, _, last_environment = report.rpartition("\nEnvironment,")
    special_days = {}
    for kind, month, day, days in SPECIAL_DAYS.findall(last_environment):
        first = date(year, int(month), 1) + timedelta(int(day) - 1)
        for offset in range(int(days)):
            special_days[_month_day(first + timedelta(offset))] = kind
    found = SUMMER_TIME.search(last_environment)
    if not found:
        return Calendar(special_days, None)
    first_month, first_day, last_month, last_day = map(int, found.groups())
    return Calendar(special_days, ((first_month, first_day), (last_month, last_day)))


def joined(period: Period, years: Mapping[int, Calendar]) -> Calendar:
    """Returns one calendar that is right on each day of the period, or refuses the period."""
    dates = [period.first + timedelta(offset) for offset in range(period.days)]
    days = [(_month_day(each), years[each.year]) for each in dates if _month_day(each) != LEAP_DAY]
    kinds = [(day, year.special_days.get(day)) for day, year in days]
    special_days = {day: kind for day, kind in kinds if kind}
    summers = [(day, year.is_summer(day)) for day, year in days]
    if all(special_days.get(day) == kind for day, kind in kinds):
        for summer_time in _possible_summer_times(summers):
            calendar = Calendar(special_days, summer_time)
            if all(calendar.is_summer(day) == is_summer for day, is_summer in summers):
                return calendar
    raise CannotMakeEnv(
        f"EnergyPlus cannot place the holidays and the summer time from {period.first} to {period.last}, "
        "since their dates differ from year to year. Set env.kwargs.episode_days to 358 or less, or give "
        "them as dates in the building, with no Apply Weekend Holiday Rule."
    )


def _possible_summer_times(summers: list[tuple[MonthDay, bool]]) -> list[tuple[MonthDay, MonthDay] | None]:
    """Returns each range from the start of a stretch of summer days to the end of one."""
    firsts = []
    lasts = []
    for is_summer, stretch in groupby(summers, key=lambda each: each[1]):
        days = [day for day, _ in stretch]
        if is_summer:
            firsts.append(days[0])
            lasts.append(days[-1])
    return [None, *product(dict.fromkeys(firsts), dict.fromkeys(lasts))]


def _month_day(day: date) -> MonthDay:
    return day.month, day.day
