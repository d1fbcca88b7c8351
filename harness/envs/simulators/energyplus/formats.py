"""Reads, edits and writes a building's objects, as IDF or as epJSON.

A file stays in its own format, since a conversion would lose the order of its objects.
"""

import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import CannotMakeEnv

Fields = dict[str, Any]

# For each kind of object that is read or written: its first fields in an IDF, under their names in epJSON.
IDF_FIELDS = {
    "Output:VariableDictionary": ("key_field",),
    "RunPeriod": (
        "name",
        "begin_month",
        "begin_day_of_month",
        "begin_year",
        "end_month",
        "end_day_of_month",
        "end_year",
        "day_of_week_for_start_day",
        "use_weather_file_holidays_and_special_days",
        "use_weather_file_daylight_saving_period",
        "apply_weekend_holiday_rule",
    ),
    "RunPeriodControl:DaylightSavingTime": ("start_date", "end_date"),
    "RunPeriodControl:SpecialDays": ("name", "start_date", "duration", "special_day_type"),
    "Schedule:File": ("name", "schedule_type_limits_name", "file_name"),
    "Schedule:File:Shading": ("file_name",),
    "SimulationControl": (
        "do_zone_sizing_calculation",
        "do_system_sizing_calculation",
        "do_plant_sizing_calculation",
        "run_simulation_for_sizing_periods",
        "run_simulation_for_weather_file_run_periods",
    ),
}


class Idf:
    SUFFIX = ".idf"

    def __init__(self, text: str) -> None:
        statements = re.sub(r"!.*", "", text).split(";")
        if statements.pop().strip() or not statements:
            raise ValueError("it is no epJSON, and as an IDF it does not end with a semicolon")
        self._objects = [[field.strip() for field in each.split(",")] for each in statements]

    def read(self, kind: str) -> list[Fields]:
        """Returns the fields of each object of a kind, without those that are blank."""
        found = [zip(IDF_FIELDS[kind], each[1:], strict=False) for each in self._of_kind(kind)]
        return [{name: value for name, value in fields if value} for fields in found]

    def update(self, kind: str, number: int, fields: Fields) -> None:
        """Sets fields of one object of a kind, which is added if it is missing. None makes a field blank."""
        if number == len(self._of_kind(kind)):
            self._objects.append([kind, f"harness {number}"] if "name" in IDF_FIELDS[kind] else [kind])
        values = self._of_kind(kind)[number]
        for name, value in fields.items():
            place = 1 + IDF_FIELDS[kind].index(name)
            values.extend([""] * (place + 1 - len(values)))
            values[place] = "" if value is None else str(value)

    def keep_first(self, kind: str) -> None:
        later = {id(each) for each in self._of_kind(kind)[1:]}
        self._objects = [each for each in self._objects if id(each) not in later]

    def remove(self, is_unwanted: Callable[[str], object]) -> None:
        self._objects = [each for each in self._objects if not is_unwanted(each[0])]

    def text(self) -> str:
        return "".join(",\n".join(each) + ";\n" for each in self._objects)

    def _of_kind(self, kind: str) -> list[list[str]]:
        return [each for each in self._objects if each[0].lower() == kind.lower()]


class EpJson:
    """Has the methods of `Idf`."""

    SUFFIX = ".epJSON"

    def __init__(self, text: str) -> None:
        self._kinds: dict[str, dict[str, Fields]] = json.loads(text)
        for kind, objects in self._kinds.items():
            if not isinstance(objects, dict) or not all(isinstance(each, dict) for each in objects.values()):
                raise ValueError(f"its {kind:.80} does not map names to objects")

    def read(self, kind: str) -> list[Fields]:
        found = self._kinds.get(kind, {}).values()
        return [{name: value for name, value in fields.items() if value != ""} for fields in found]

    def update(self, kind: str, number: int, fields: Fields) -> None:
        objects = self._kinds.setdefault(kind, {})
        if number == len(objects):
            objects[f"harness {number}"] = {}
        values = list(objects.values())[number]
        for name, value in fields.items():
            values[name] = value
            if value is None:
                del values[name]

    def keep_first(self, kind: str) -> None:
        for name in list(self._kinds.get(kind, {}))[1:]:
            del self._kinds[kind][name]

    def remove(self, is_unwanted: Callable[[str], object]) -> None:
        self._kinds = {kind: objects for kind, objects in self._kinds.items() if not is_unwanted(kind)}

    def text(self) -> str:
        return json.dumps(self._kinds)


Model = Idf | EpJson


def read_text(path: Path) -> str:
    """Returns a building file's text, in whichever encoding an editor has saved it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CannotMakeEnv(f"env.kwargs.building cannot be read: {error}") from error
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def parse(text: str) -> Model:
    try:
        return EpJson(text) if text.lstrip().startswith("{") else Idf(text)
    except (RecursionError, ValueError) as error:
        raise CannotMakeEnv(f"env.kwargs.building cannot be read: {error}.") from error
