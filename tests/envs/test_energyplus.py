"""env=energyplus, on the real simulator: a hut of the test's own, and the shipped office."""

import json
import shutil
import subprocess
import sys
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
from pyenergyplus.api import EnergyPlusAPI

from harness.config.compose import compose
from harness.config.mappings import typed
from harness.envs.checks.checked import CheckedEnv
from harness.envs.simulators.energyplus import (
    EnergyPlus,
    child,
    controller,
    engine,
    holidays,
    office,
    periods,
)
from harness.errors import CannotMakeEnv, EnvFault
from harness.util import temporary
from harness.util.units import MIB
from tests import restarts
from tests.inprocess import Trainer
from tests.support import ENVS

HUT = ENVS / "hut" / "hut.idf"
HEATING = {
    "component": "Schedule:Constant",
    "control": "Schedule Value",
    "key": "Setpoint",
    "range": [10, 25],
}
TASK = {
    "building": str(HUT),
    "weather": office.TASK["weather"],
    "variables": {"room": ["Zone Air Temperature", "Room"]},
    "meters": {"lamp": "Electricity:Facility", "heat": "DistrictHeatingWater:Facility"},
    "actuators": {"heating": HEATING},
    "reward": "hut.hut_task:reward",
    "episode_days": 1,
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Closes a test's envs. None may leave a process, or a file in the scratch and working folder."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv(temporary.VARIABLE, str(folder))
    monkeypatch.chdir(folder)
    engines = []
    make = engine.Engine
    monkeypatch.setattr(engine, "Engine", lambda: engines.append(make()) or engines[-1])
    yield folder
    for each in engines:
        each.close()
    assert list(folder.iterdir()) == []
    assert simulators() == []


def simulators():
    return [each for each in psutil.Process().children() if child.__file__ in each.cmdline()]


def hut(**changes):
    return EnergyPlus(**TASK | changes)


def play(env, seed=0, act=lambda _: [20.0]):
    """Returns each step of an episode."""
    observation, _ = env.reset(seed=seed)
    steps = []
    while not steps or not steps[-1][3]:
        steps.append(env.step(act(observation)))
        observation = steps[-1][0]
    return steps


def observations(steps):
    return [step[0].tolist() for step in steps]


def edited(tmp_path, old, new):
    path = tmp_path / "edited.idf"
    assert old in HUT.read_text()
    path.write_text(HUT.read_text().replace(old, new))
    return path


def overrides_of(task):
    return typed({f"env.kwargs.{key}": value for key, value in task.items()})


def test_a_step_sets_the_actuator_and_adds_up_its_timesteps():
    steps = play(hut(), act=lambda _: [99.0])
    observation, reward, terminated, truncated, info = steps[-1]
    assert len(steps) == 23
    assert observation[0] == pytest.approx(25, abs=0.01)
    assert observation[1] == pytest.approx(100 * 3600)  # EnergyPlus gives no handle on this first meter.
    assert observation[2] > 0
    assert reward == pytest.approx(-5, abs=0.01)
    assert info["timesteps"] == 4
    assert truncated
    assert not terminated


def test_the_length_of_a_step_does_not_change_the_sums():
    def heat_after_two_hours(step_minutes):
        steps = play(hut(step_minutes=step_minutes), act=lambda _: [18.0])
        return sum(info["heat"] for *_, info in steps if not 0 < info["hour"] <= 2)

    assert heat_after_two_hours(None) == pytest.approx(heat_after_two_hours(120))


def test_the_seed_chooses_the_first_day_on_the_buildings_own_calendar():
    env = hut()
    firsts = [env.reset(seed=seed)[1] for seed in range(6)]
    env.close()
    assert len({info["day_of_year"] for info in firsts}) > 3
    for info in firsts:
        assert 2 <= info["day_of_year"] <= 20
        assert info["day_of_week"] == info["day_of_year"] % 7  # 2 January is a Wednesday.


def test_the_clock_knows_holidays_and_summer_time():
    env = hut(run_period=["01-07", "01-07"])
    _, feast = env.reset(seed=0)
    env.close()
    assert feast["is_holiday"]
    assert not feast["is_workday"]
    assert feast["hour"] == 1
    assert play(hut(run_period=["07-01", "07-01"]))[0][4]["hour"] == 3


def test_an_episode_may_be_a_whole_run_period_that_passes_the_new_year():
    steps = play(hut(run_period=["12-31", "01-02"], episode_days=None))
    assert len(steps) == 3 * 24 - 1
    assert steps[-1][4]["day_of_year"] == 2


@pytest.mark.parametrize(
    ("period", "first_day", "summer_hours"), [(["01-06", "01-08"], 6, 0), (["07-05", "07-07"], 186, 1)]
)
def test_the_hour_and_the_day_give_one_moment(period, first_day, summer_hours):
    infos = [step[4] for step in play(hut(run_period=period, episode_days=None, step_minutes=None))]
    hours = [24 * (info["day_of_year"] - first_day) + info["hour"] - summer_hours for info in infos]
    assert hours == [timestep / 4 for timestep in range(2, 3 * 96 + 1)]
    assert [info["day_of_week"] for info in infos] == [info["day_of_year"] % 7 for info in infos]
    assert [info["is_holiday"] for info in infos] == [info["day_of_year"] == 7 for info in infos]


def days_of(steps):
    return {info["day_of_year"]: (info["day_of_week"], info["is_holiday"]) for *_, info in steps}


def test_the_days_after_new_year_are_the_next_years_wherever_an_episode_begins(tmp_path):
    building = edited(tmp_path, "Wednesday;", "Wednesday, No, No, No;")  # No holiday leaves a weekend.
    building.write_text(building.read_text().replace("Feast, 1/7", "Feast, 1/3"))
    winter = {"building": building, "run_period": ["12-31", "01-04"]}
    whole = days_of(play(hut(**winter, episode_days=None)))
    assert whole == {365: (1, False), 1: (2, False), 2: (3, False), 3: (4, True), 4: (5, False)}
    env = hut(**winter, episode_days=2)
    for seed in range(4):
        assert days_of(play(env, seed)).items() <= whole.items()


def with_moving_days(tmp_path):
    """Returns a hut from Friday, 1 December 2017, whose holidays and summer time follow rules."""
    building = edited(tmp_path, "1, 2, , 1, 20, , Wednesday", "12, 1, 2017, 3, 31, 2019")
    days = "RunPeriodControl:SpecialDays, King, 3rd Monday in January, 2, Holiday;\n"
    days += "RunPeriodControl:SpecialDays, Late, Last Monday in December, 1, Holiday;\n"
    text = building.read_text().replace("4/1, 10/1", "2nd Sunday in January, 1st Sunday in November")
    building.write_text(text + days)
    return building


@pytest.mark.parametrize(("first", "in_2017"), [("12-20", [359]), ("12-28", []), ("12-31", [])])
def test_holidays_and_summer_time_after_new_year_are_those_of_the_new_year(tmp_path, first, in_2017):
    env = hut(building=with_moving_days(tmp_path), run_period=[first, "01-18"], episode_days=None)
    noons = [info for *_, info in play(env) if info["hour"] == 12]
    # 7 January 2018 is a Sunday, so that holiday moves to the Monday.
    assert [info["day_of_year"] for info in noons if info["is_holiday"]] == [*in_2017, 8, 15, 16]
    late_hours = [info["day_of_year"] for *_, info in play(env) if info["hour"] == 25]
    assert late_hours == [14, 15, 16, 17, 18]


def test_an_episode_in_which_a_date_is_a_holiday_only_once_is_refused(tmp_path):
    env = hut(building=with_moving_days(tmp_path), episode_days=None)
    with pytest.raises(CannotMakeEnv, match="their dates differ from year to year"):
        env.reset(seed=0)


@pytest.mark.parametrize("summer", [((3, 12), (11, 5)), ((10, 1), (4, 2))])
@pytest.mark.parametrize("shift", [-1, 6])
def test_any_episode_of_358_days_has_one_calendar(summer, shift):
    moved = [date(2018, *day) + timedelta(shift) for day in summer]
    years = {
        2017: holidays.Calendar({(5, 29): "Holiday"}, summer),
        2018: holidays.Calendar({(5, 28): "Holiday"}, tuple((each.month, each.day) for each in moved)),
    }
    for period in periods.episodes(periods.Period(date(2017, 1, 9), date(2018, 12, 23)), 358):
        calendar = holidays.joined(period, years)
        assert calendar.is_summer((7, 1)) != calendar.is_summer((1, 1))


@pytest.mark.parametrize(
    ("day", "year"), [("12-01", 2017), ("01-02", 2018), ("03-31", 2018), ("04-01", 2017)]
)
def test_a_run_period_keeps_the_year_that_the_building_gives_its_first_day(day, year):
    own = periods.Period(date(2017, 11, 1), date(2018, 3, 31))
    assert periods.chosen([day, day], own).first.year == year


def test_a_leap_day_that_the_weather_lacks_is_passed_over(tmp_path):
    building = edited(tmp_path, "1, 2, , 1, 20, , Wednesday", "2, 28, 2016, 3, 1, 2016")
    assert len(play(hut(building=building, episode_days=None))) == 2 * 24 - 1


@pytest.mark.parametrize("weekday", periods.WEEKDAYS)
def test_a_year_is_found_for_each_day_of_the_week(weekday):
    period = periods.of_building({"begin_month": "3", "day_of_week_for_start_day": weekday.upper()})
    assert periods.WEEKDAYS[period.first.weekday()] == weekday
    assert period.last == date(period.first.year, 12, 31)


def test_an_episode_repeats_beside_another_and_after_one_that_was_cut_short():
    alone = observations(play(hut(), seed=1))
    env = hut()
    other = hut()
    env.reset(seed=2)
    other.reset(seed=3)

    def act(_):
        other.step([12.0])
        return [20.0]

    assert observations(play(env, seed=1, act=act)) == alone


def test_epjson_gives_the_same_episode(tmp_path):
    api = EnergyPlusAPI()
    api.runtime.run_energyplus(
        api.state_manager.new_state(), ["--convert-only", "-d", str(tmp_path), str(HUT)]
    )
    path = tmp_path / "hut.epJSON"
    model = json.loads(path.read_text())
    model["RunPeriod"] = dict(reversed(model["RunPeriod"].items()))  # The conversion has sorted them.
    path.write_text(json.dumps(model))
    assert observations(play(hut(building=path))) == observations(play(hut()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it_gives_the_same_episode(tmp_path, encoding):
    path = tmp_path / "my hut, 2.IDF"
    path.write_text(f"! 20 °C\n{HUT.read_text().upper()}", encoding, newline="\r\n")
    assert observations(play(hut(building=path))) == observations(play(hut()))


def test_a_schedules_file_must_be_named_and_is_then_read(tmp_path):
    building = edited(
        tmp_path,
        "Lights, Lamp, Room, On",
        r"Schedule:File, Dim, Any, C:\data\dim.csv, 1, 0; Lights, Lamp, Room, Dim",
    )
    (tmp_path / "dim.csv").write_text("0.5\n" * 8760)
    with pytest.raises(CannotMakeEnv, match=r"dim\.csv.*env\.kwargs\.schedule_files"):
        hut(building=building)
    steps = play(hut(building=building, schedule_files=[tmp_path / "dim.csv"]))
    assert steps[0][4]["lamp"] == pytest.approx(50 * 3600)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"variables": {"room": ["Zone Air Temp", "Room"]}}, "nearest are: 'Zone Air Temperature'"),
        ({"variables": {"room": ["zone air temperature", "Rom"]}}, "no key of Zone Air Temp.*: 'ROOM'"),
        ({"meters": {"lamp": "Electric:Facility"}}, "meters.lamp.*nearest are: 'Electricity:Facility'"),
        ({"actuators": {"a": HEATING | {"component": "Schedule:Const"}}}, "are: 'Schedule:Constant'"),
        ({"actuators": {"a": HEATING | {"control": "Value"}}}, "are: 'Schedule Value'"),
        ({"actuators": {"a": HEATING | {"key": ["Setpoint", "Setpiont"]}}}, "'Setpiont'.*are: 'SETPOINT'"),
        ({"actuators": {"a": HEATING | {"range": [3, 1]}}}, "actuators.a.*rise"),
        ({"actuators": {"room": HEATING}}, "room names two things"),
        ({"variables": {"room": "Zone Air Temperature"}}, r"Write variables as \{NAME"),
        ({"clock": ["hours"]}, "nearest are: 'hour'"),
        ({"step_minutes": 20}, "timestep of 15 minutes"),
        ({"episode_days": 30}, "No episode of 30 days fits"),
        ({"run_period": ["13-01", "02-01"]}, "MONTH-DAY"),
        ({"reward": None, "weather": None}, r"also give env\.kwargs\.weather, env\.kwargs\.reward"),
        ({"building": "nowhere.idf"}, "no such file"),
        ({"building": __file__}, "building cannot be read"),
        ({"weather": str(HUT)}, r"(?s)before its first timestep.*EPW"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_argument_is_refused_with_its_cause(change, words):
    with pytest.raises(CannotMakeEnv, match=words):
        hut(**change).reset(seed=0)


def test_energypluss_own_error_in_the_building_is_shown(tmp_path):
    with pytest.raises(CannotMakeEnv, match=r"(?si)Severe.*Plank"):
        hut(building=edited(tmp_path, "Construction, Planks", "Construction, Boards")).reset(seed=0)


def test_energypluss_own_error_in_an_episode_is_shown():
    actuators = office.TASK["actuators"] | {
        "heating": office.TASK["actuators"]["heating"] | {"range": [0, 40]}
    }
    with pytest.raises(RuntimeError, match=r"(?s)EnergyPlus failed.*heating set-?point"):
        play(EnergyPlus(actuators=actuators, episode_days=1), act=lambda _: [40.0, 23.0])


@pytest.mark.parametrize(
    ("reward", "error"), [(lambda values: values["nothing"], KeyError), (lambda _: None, EnvFault)]
)
def test_a_bad_reward_function_fails_the_step(reward, error):
    with pytest.raises(error):
        play(hut(reward=reward))


def test_the_offices_controller_is_its_own_schedule():
    variables = {name: ["Schedule Value", name] for name in ("HTGSETP_SCH", "CLGSETP_SCH")}
    idle = {"idle": office.TASK["actuators"]["heating"] | {"key": "WORK_EFF_SCH", "range": [0, 1]}}
    # From a Friday over a weekend and a holiday, in summer time.
    period = {"run_period": ["09-01", "09-05"], "episode_days": None, "step_minutes": None}
    steps = play(EnergyPlus(variables=variables, actuators=idle, reward=len, **period), act=lambda _: [0.0])
    for before, after in pairwise(steps):
        assert controller(before[0]) == pytest.approx(after[0][:2])


def test_the_preset_alone_makes_the_office():
    env = CheckedEnv(compose(["env=energyplus"]).env)
    env.reset(0, None)
    assert env.step(np.zeros(2, np.float32)).reward <= 0
    env.close()


def test_the_process_that_energyplus_leaks_in_is_replaced_and_no_episode_shows_it(monkeypatch, scratch):
    monkeypatch.setattr(engine, "MOST_GROWTH_BYTES", MIB)
    env = EnergyPlus(episode_days=1)
    first = observations(play(env, act=controller))
    descriptors = psutil.Process().num_fds()
    pids = set()
    for _ in range(6):
        assert observations(play(env, act=controller)) == first
        (process,) = simulators()
        pids.add(process.pid)
    assert len(pids) > 1
    assert psutil.Process().num_fds() == descriptors
    assert list(scratch.iterdir()) == []


def test_a_killed_simulator_fails_the_step_and_the_next_reset_starts_another(scratch):
    env = hut()
    env.reset(seed=0)
    simulators()[0].kill()
    with pytest.raises(RuntimeError, match="signal SIGKILL"):
        env.step([20.0])
    assert list(scratch.iterdir()) == []
    assert len(play(env)) == 23


def test_a_simulator_whose_owner_is_killed_removes_its_files_and_ends(scratch):
    program = "from harness.envs.simulators.energyplus import EnergyPlus; import os; "
    program += f"env = EnergyPlus(**{TASK | {'reward': 'builtins:len'}}); env.reset(); os._exit(3)"
    # It returns once the simulator too has let go of the output.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert done.returncode == 3
    assert list(scratch.iterdir()) == []


def test_a_restart_in_the_middle_of_episodes_is_exact(tmp_path):
    overrides = ["env=energyplus", "agent=ppo", "agent.rollout_steps=64", "train.envs=2", *overrides_of(TASK)]
    overrides += ["env.kwargs.episode_days=2", "eval.every_steps=0", "checkpoint.every_steps=60"]
    whole = restarts.unbroken(tmp_path / "whole", overrides)
    first = Trainer(tmp_path / "broken", *overrides, f"train.steps={restarts.STEPS}")
    restarts.end_at(first, 150, "kill")
    broken = restarts.unbroken(tmp_path / "broken", overrides)
    for trainer in (whole, first, broken):
        trainer.pool.close()
    assert broken.result == whole.result
    assert broken.sent("inexact") == []


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_killed_sidecar_leaves_no_output_and_an_edit_does_not_reach_the_run(new_run, tmp_path):
    project = shutil.copytree(HUT.parent, tmp_path / "project")
    task = TASK | {"building": "hut.idf", "reward": "hut_task:reward"}
    overrides = ["env=energyplus", "agent=ppo", f"env.code={project}", *overrides_of(task), "runtime=local"]
    overrides += ["budget.memory=2GiB", "train.steps=2048", "eval.every_steps=1024", "eval.episodes=2"]
    run = new_run(*overrides, "env.sidecar=true", "checkpoint.every_steps=256").start()
    assert run.until(lambda: run.events("checkpoint")), run.output
    sidecar = run.job("sim")
    folder = Path(sidecar.cmdline()[-1])
    outputs = run.until(lambda: list(folder.glob("energyplus-*")), every_s=0.01)
    (project / "hut.idf").write_text("no building")
    sidecar.kill()
    assert run.wait() == 0, run.output
    assert not outputs[0].exists()
    assert run.events("crash", "oom")
    assert run.record["exact"]
