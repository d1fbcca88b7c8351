"""The days that a building is simulated for, and those of them on which an episode may start."""

import calendar
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from harness.envs.simulators.energyplus.formats import Fields
from harness.errors import CannotMakeEnv

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
USUAL_YEAR = 2017  # EnergyPlus's own, for a run period that gives neither a year nor a day of the week
WHOLE_YEAR = {"begin_month": 1, "begin_day_of_month": 1, "end_month": 12, "end_day_of_month": 31}


class Period(NamedTuple):
    first: date
    last: date

    @property
    def days(self) -> int:
        return (self.last - self.first).days + 1

    def fields(self) -> Fields:
        """Returns the fields of a RunPeriod. Its year decides the days of the week."""
        return {
            "begin_month": self.first.month,
            "begin_day_of_month": self.first.day,
            "begin_year": self.first.year,
            "end_month": self.last.month,
            "end_day_of_month": self.last.day,
            "end_year": self.last.year,
            "day_of_week_for_start_day": None,
        }


def of_building(fields: Fields) -> Period:
    """Returns the period that the fields of a RunPeriod give."""
    fields = WHOLE_YEAR | fields
    try:
        begin = _whole(fields["begin_month"]), _whole(fields["begin_day_of_month"])
        end = _whole(fields["end_month"]), _whole(fields["end_day_of_month"])
        if "begin_year" in fields:
            year = _whole(fields["begin_year"])
        else:
            year = _year_for(begin, fields.get("day_of_week_for_start_day"))
        if "end_year" in fields:
            return Period(date(year, *begin), date(_whole(fields["end_year"]), *end))
        return _from(year, begin, end)
    except (OverflowError, TypeError, ValueError) as error:
        raise CannotMakeEnv(f"The building's RunPeriod gives no dates: {error}.") from error


def chosen(run_period: Sequence[str], own: Period) -> Period:
    """Returns the period that env.kwargs.run_period gives, on the calendar of the building's `own`."""
    try:
        first, last = (datetime.strptime(f"{own.first.year}-{each}", "%Y-%m-%d") for each in run_period)
        begin = first.month, first.day
        next_year = first.year + 1
        owns_it_next_year = (next_year, *begin) <= (own.last.year, own.last.month, own.last.day)
        year = next_year if first.date() < own.first and owns_it_next_year else first.year
        return _from(year, begin, (last.month, last.day))
    except ValueError as error:
        raise CannotMakeEnv(
            f"env.kwargs.run_period={list(run_period)} must be a first and a last day of {own.first.year}, "
            "each as MONTH-DAY, such as [06-01,08-31]."
        ) from error


def episodes(whole: Period, days: int | None) -> list[Period]:
    """Returns each episode of so many days. None begins or ends on a leap day, which weather files lack."""
    days = days or whole.days
    found = []
    for offset in range(whole.days - days + 1):
        first = whole.first + timedelta(offset)
        episode = Period(first, first + timedelta(days - 1))
        if all((each.month, each.day) != (2, 29) for each in episode):
            found.append(episode)
    if not found or days < 1:
        raise CannotMakeEnv(
            f"No episode of {days} days fits the run period from {whole.first} to {whole.last}, and none may "
            "begin or end on 29 February. Change env.kwargs.episode_days or env.kwargs.run_period."
        )
    return found


def _from(year: int, begin: tuple[int, int], end: tuple[int, int]) -> Period:
    """Returns the period that begins in this year. One that ends before it begins goes into the next."""
    return Period(date(year, *begin), date(year + (end < begin), *end))


def _year_for(begin: tuple[int, int], weekday: object) -> int:
    """Returns a year in which the first day is that day of the week, with no leap day in it or the next."""
    if weekday is None:
        return USUAL_YEAR
    for year in range(USUAL_YEAR, USUAL_YEAR - 28, -1):
        is_plain = not (calendar.isleap(year) or calendar.isleap(year + 1))
        if is_plain and WEEKDAYS[date(year, *begin).weekday()] == str(weekday).lower():
            return year
    raise ValueError(f"{weekday!r:.80} is no day of the week")


def _whole(value: str | float) -> int:
    return int(float(value))
