"""The shipped task: the thermostats of the US Department of Energy's small reference office, in Chicago."""

import math
from typing import Any

import numpy as np

from harness.envs.simulators.energyplus import clock

ZONES = {
    "core": "Core_ZN",
    "south": "Perimeter_ZN_1",
    "east": "Perimeter_ZN_2",
    "north": "Perimeter_ZN_3",
    "west": "Perimeter_ZN_4",
}
# The building's own schedule: its heating and cooling setpoints in °C, and the hours of the first pair.
OPEN = (21.0, 24.0)
SETBACK = (15.6, 26.7)
WORKDAY_HOURS = (6, 22)
SATURDAY_HOURS = (6, 18)

JOULES_PER_KWH = 3.6e6
KWH_PER_PERCENT_HOUR = 1.0  # what it is worth that one percent fewer of a full office are dissatisfied
LEAST_PERCENT_DISSATISFIED = 5.0


def reward(values: dict[str, float]) -> tuple[float, dict[str, float]]:
    """Returns the cost of a timestep as a negative number, and the figures that it comes from."""
    energy_kwh = (values["electricity"] + values["gas"]) / JOULES_PER_KWH
    occupied_hours = values["occupancy"] * values["timestep_hours"]
    percent = sum(_percent_dissatisfied(values[zone]) for zone in ZONES) / len(ZONES)
    avoidable = (percent - LEAST_PERCENT_DISSATISFIED) * occupied_hours
    figures = {
        "energy_kwh": energy_kwh,
        "occupied_hours": occupied_hours,
        "dissatisfied_hours": occupied_hours * percent / 100,
    }
    return -energy_kwh - KWH_PER_PERCENT_HOUR * avoidable, figures


def controller(observation: np.ndarray) -> np.ndarray:
    """Returns the setpoints of the building's own thermostat schedule."""
    now = dict(zip(clock.OBSERVED, observation[-len(clock.OBSERVED) :], strict=True))
    minutes = round(math.atan2(now["hour_sin"], now["hour_cos"]) / math.tau * 24 * 60)
    hour = minutes / 60 % 24
    opens, closes = WORKDAY_HOURS if now["is_workday"] else SATURDAY_HOURS
    is_open_today = now["day_of_week"] <= clock.SATURDAY and not now["is_holiday"]
    return np.array(OPEN if is_open_today and opens <= hour < closes else SETBACK, np.float32)


def _percent_dissatisfied(vote: float) -> float:
    """Returns Fanger's predicted percentage of dissatisfied for a predicted mean vote, as in ISO 7730."""
    return 100 - 95 * math.exp(-0.03353 * vote**4 - 0.2179 * vote**2)


def _setpoint(schedule: str, low: float, high: float) -> dict[str, Any]:
    return {
        "component": "Schedule:Compact",
        "control": "Schedule Value",
        "key": schedule,
        "range": [low, high],
    }


TASK: dict[str, Any] = {
    "building": "RefBldgSmallOfficeNew2004_Chicago.idf",
    "weather": "USA_IL_Chicago-OHare.Intl.AP.725300_TMY3.epw",
    "variables": {
        **{name: ["Zone Thermal Comfort Fanger Model PMV", f"{zone} People"] for name, zone in ZONES.items()},
        "indoors": ["Zone Mean Air Temperature", ZONES["north"]],
        "outdoors": ["Site Outdoor Air Drybulb Temperature", "Environment"],
        "occupancy": ["Schedule Value", "BLDG_OCC_SCH"],
    },
    "meters": {"electricity": "Electricity:HVAC", "gas": "NaturalGas:HVAC"},
    "actuators": {
        "heating": _setpoint("HTGSETP_SCH", 12.0, 23.0),
        "cooling": _setpoint("CLGSETP_SCH", 23.0, 30.0),
    },
    "reward": reward,
}
