"""A building's file, made ready for one episode: its days, no reports, and the files that it reads."""

import copy
import re
import shutil
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from harness.envs.simulators.energyplus import formats, periods
from harness.envs.simulators.energyplus.holidays import Calendar
from harness.envs.simulators.energyplus.periods import Period
from harness.errors import CannotMakeEnv

# These only write files. The two that stay change the results, and add meters.
REPORTS = re.compile(r"Output(Control)?:(?!Diagnostics|EnvironmentalImpactFactors)", re.IGNORECASE)
SCHEDULES_FROM_FILES = ("Schedule:File", "Schedule:File:Shading")
ONLY_THE_WEATHER_FILE = {
    "run_simulation_for_sizing_periods": "No",
    "run_simulation_for_weather_file_run_periods": "Yes",
}
NO_RULES_FOR_DAYS = {
    "use_weather_file_holidays_and_special_days": "No",
    "use_weather_file_daylight_saving_period": "No",
    "apply_weekend_holiday_rule": "No",
}


class Building:
    def __init__(self, path: Path, schedule_files: Sequence[Path]) -> None:
        self._schedule_files = {each.name.casefold(): each for each in schedule_files}
        model = formats.parse(formats.read_text(path))
        run_periods = model.read("RunPeriod")
        self.run_period = periods.of_building(run_periods[0] if run_periods else {})
        model.remove(REPORTS.match)
        model.keep_first("RunPeriod")
        model.update("SimulationControl", 0, ONLY_THE_WEATHER_FILE)
        self._model = model
        self._files = _files_of(model)
        self._require_schedule_files()

    def write(
        self, folder: Path, period: Period, calendar: Calendar | None = None, *, lists_variables: bool = False
    ) -> Path:
        """Writes the building into a folder, to be simulated for this period, and returns its path.

        A `calendar` takes the place of the building's and the weather file's own.
        """
        model = _with_calendar(self._model, calendar) if calendar else self._model
        model.update("RunPeriod", 0, period.fields())
        if lists_variables:
            model.update("Output:VariableDictionary", 0, {"key_field": "regular"})
        for kind, number, name in self._files:
            own = shutil.copyfile(self._schedule_files[name.casefold()], folder / name)
            model.update(kind, number, {"file_name": str(own)})
        path = folder / f"building{model.SUFFIX}"
        path.write_text(model.text(), "utf-8")
        return path

    def _require_schedule_files(self) -> None:
        """Refuses a file that the config does not name, since it would have no mount and no checksum."""
        needed = {name.casefold(): name for _, _, name in self._files}
        missing = [name for key, name in needed.items() if key not in self._schedule_files]
        if missing:
            raise CannotMakeEnv(
                f"The building reads schedules from {', '.join(missing)}. List their paths in "
                "env.kwargs.schedule_files."
            )
        for key, path in self._schedule_files.items():
            if key not in needed:
                raise CannotMakeEnv(
                    f"env.kwargs.schedule_files has {path}, which the building does not read."
                )


def _with_calendar(original: formats.Model, calendar: Calendar) -> formats.Model:
    model = copy.deepcopy(original)
    model.remove(lambda kind: kind.lower().startswith("runperiodcontrol:"))
    model.update("RunPeriod", 0, NO_RULES_FOR_DAYS)
    for number, ((month, day), kind) in enumerate(calendar.special_days.items()):
        fields = {"start_date": f"{month}/{day}", "duration": 1, "special_day_type": kind}
        model.update("RunPeriodControl:SpecialDays", number, fields)
    if calendar.summer_time:
        first, last = (f"{month}/{day}" for month, day in calendar.summer_time)
        model.update("RunPeriodControl:DaylightSavingTime", 0, {"start_date": first, "end_date": last})
    return model


def _files_of(model: formats.Model) -> list[tuple[str, int, str]]:
    """Returns the kind and number of each object that reads a file, and that file's name without a folder."""
    return [
        (kind, number, PureWindowsPath(str(fields["file_name"])).name)
        for kind in SCHEDULES_FROM_FILES
        for number, fields in enumerate(model.read(kind))
        if "file_name" in fields
    ]
