"""EnergyPlus's default task: its bare steps, and the shipped config beside fixed thermostat schedules."""

import ctypes
import datetime
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from pyenergyplus.api import EnergyPlusAPI

from benchmarks.bench import Bench, finish, row
from harness import api
from harness.envs.simulators.energyplus import EnergyPlus, child, controller, engine, office
from harness.envs.simulators.energyplus.building import Building
from harness.envs.simulators.energyplus.periods import Period

# One week for every episode, since the weather decides how long EnergyPlus takes.
WEEK = Period(datetime.date(2017, 4, 3), datetime.date(2017, 4, 9))
OVERRIDES = ["env=energyplus", "env.kwargs.run_period=[04-03,04-09]"]
EPISODE_STEPS = 7 * 24 - 1
TURN_STEPS = 4 * EPISODE_STEPS
TIMESTEPS_A_STEP = 6
EXPERIMENT = "+experiment=tuned_sac_energyplus"
SEEDS = (0, 1, 2)
# Training meets most days of Chicago's year. So the unseen episodes have another town's weather: one week of
# each month.
UNSEEN_WEATHER = "USA_IL_University.of.Illinois-Willard.AP.725315_TMY3.epw"
UNSEEN_WEEKS = [(f"{month}-10", f"{month}-16") for month in range(1, 13)]

Policy = Callable[[np.ndarray], Any]


def action(step: int) -> tuple[float, float]:
    return office.OPEN if 5 <= step % EPISODE_STEPS % 24 < 21 else office.SETBACK


def bare_steps(count: int) -> float:
    """Returns the seconds for so many steps of a plain callback. Its input file is written beforehand."""
    weather = engine.examples("weather")[office.TASK["weather"]]
    with tempfile.TemporaryDirectory() as folder:
        building = Building(engine.examples("model")[office.TASK["building"]], []).write(Path(folder), WEEK)
        energyplus = EnergyPlusAPI()
        began = time.perf_counter()
        for _ in range(count // EPISODE_STEPS):
            _bare_episode(energyplus, ["-d", folder, "-w", str(weather), str(building)])
        return time.perf_counter() - began


def _bare_episode(energyplus: Any, options: list[str]) -> None:
    """Reads the task's values and computes its reward at each timestep, and acts at each step."""
    exchange = energyplus.exchange
    task = office.TASK
    variables: dict[str, int] = {}
    meters: dict[str, int] = {}
    actuators: list[int] = []
    timesteps = 0

    def on_timestep(state: ctypes.c_void_p) -> None:
        nonlocal timesteps
        if exchange.warmup_flag(state) or exchange.kind_of_sim(state) != child.WEATHER_FILE_RUN:
            return
        if not timesteps:
            for name, variable in task["variables"].items():
                variables[name] = exchange.get_variable_handle(state, *variable)
            for name, meter in task["meters"].items():
                meters[name] = exchange.get_meter_handle(state, meter)
            for each in task["actuators"].values():
                actuators.append(
                    exchange.get_actuator_handle(state, each["component"], each["control"], each["key"])
                )
        timesteps += 1
        values = {"timestep_hours": 1 / TIMESTEPS_A_STEP}
        for name, handle in variables.items():
            values[name] = exchange.get_variable_value(state, handle)
        for name, handle in meters.items():
            values[name] = exchange.get_meter_value(state, handle)
        office.reward(values)
        if timesteps % TIMESTEPS_A_STEP == 0:
            for handle, value in zip(actuators, action(timesteps // TIMESTEPS_A_STEP - 1), strict=True):
                exchange.set_actuator_value(state, handle, value)

    state = energyplus.state_manager.new_state()
    energyplus.runtime.set_console_output_status(state, False)
    for variable in task["variables"].values():
        exchange.request_variable(state, *variable)
    energyplus.runtime.callback_end_zone_timestep_after_zone_reporting(state, on_timestep)
    if energyplus.runtime.run_energyplus(state, options):
        raise RuntimeError("EnergyPlus failed.")
    energyplus.state_manager.delete_state(state)


def compare(bench: Bench) -> None:
    """Prints the energy and the discomfort of each controller, in the same unseen weeks."""
    row("thermostats", "kWh a week", "% of occupants dissatisfied")
    row("`controller`, the building's own schedule", *score(controller))
    row("its setpoints, only from 6:00 to 18:00 on workdays", *score(office_hours))
    for seed in SEEDS:
        with bench.run(EXPERIMENT, f"seed={seed}") as run:
            row(f"the last policy of seed {seed}", *score(api.load_policy(finish(run).path).act))


def office_hours(observation: np.ndarray) -> tuple[float, float]:
    hour_sin, hour_cos, _, is_workday, _ = observation[-5:]
    hour = round(math.atan2(hour_sin, hour_cos) / math.tau * 24) % 24
    return office.OPEN if is_workday and 6 <= hour < 18 else office.SETBACK


def score(act: Policy) -> tuple[str, str]:
    sums = dict.fromkeys(("energy_kwh", "occupied_hours", "dissatisfied_hours"), 0.0)
    for week in UNSEEN_WEEKS:
        env = EnergyPlus(weather=UNSEEN_WEATHER, run_period=week)
        observation, _ = env.reset(seed=0)
        is_over = False
        while not is_over:
            observation, _, _, is_over, info = env.step(act(observation))
            for name in sums:
                sums[name] += info[name]
        env.close()
    percent = 100 * sums["dissatisfied_hours"] / sums["occupied_hours"]
    return f"{sums['energy_kwh'] / len(UNSEEN_WEEKS):.1f}", f"{percent:.2f}"
