"""SUMO's default task: its bare steps, and the shipped config beside fixed-time lights."""

import importlib
import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.bench import Bench, finish, row
from harness import api
from harness.envs.simulators.sumo import TrafficLight, controller, packages
from harness.envs.simulators.sumo.settings import Settings
from harness.envs.simulators.sumo.simulation import Simulation

OVERRIDES = ["env=sumo"]
TASK = Settings()
TURN_STEPS = 20 * TASK.episode_seconds // TASK.step_seconds
EXPERIMENT = "+experiment=tuned_dqn_sumo"
SEEDS = (0, 1, 2)
# SUMO's own seeds. A run draws those of its episodes from 2**31, so it has hardly met these.
UNSEEN_EPISODES = range(1000, 1020)
PLANNING_EPISODES = range(10)
# The greens that are tried for a fixed plan: of the minor road, and of the major one.
GREENS_S = (range(7, 12), range(16, 25, 2))
PLAN = """<additional><tlLogic id="t" type="static" programID="plan">
<phase duration="{}" state="GGrr"/><phase duration="2" state="yyrr"/>
<phase duration="{}" state="rrGG"/><phase duration="2" state="rryy"/>
</tlLogic></additional>"""


def action(step: int) -> int:
    return int(step % 6 >= 2)


def bare_steps(count: int) -> float:
    """Returns the seconds for so many steps of sumo-rl's own env at its fastest: on libsumo, with no info."""
    os.environ["LIBSUMO_AS_TRACI"] = "quiet"
    importlib.import_module("traci")  # It becomes libsumo only if it is imported before that.
    examples = packages.examples("*.xml")
    env = packages.sumo_rl().SumoEnvironment(
        str(examples[TASK.net]),
        str(examples[TASK.routes]),
        num_seconds=TASK.episode_seconds,
        reward_fn=TASK.reward,
        single_agent=True,
        add_system_info=False,
        add_per_agent_info=False,
        sumo_warnings=False,
        additional_sumo_cmd="--no-step-log",
    )
    is_over = True
    began = time.perf_counter()
    for step in range(count):
        if is_over:
            env.reset(seed=step)
        _, _, _, is_over, _ = env.step(action(step))
    env.close()
    return time.perf_counter() - began


def compare(bench: Bench) -> None:
    """Prints the seconds that a vehicle waits, as SUMO itself counts them, on the same unseen episodes."""
    row("lights", "seconds of waiting for a vehicle", "episodes with less than under any fixed plan")
    with bench.folder() as folder:
        greens_s = _best_greens(folder)
        plan = _write_plan(folder, greens_s)
        fixed = {
            "the net's own program": _play(folder, lambda _: 0, own_program=True),
            "`controller`, a plan in whole steps": _play(folder, controller),
            f"the best plan, with greens of {greens_s[0]} s and {greens_s[1]} s": _play(
                folder, lambda _: 0, own_program=True, additional=plan
            ),
        }
        for name, waits in fixed.items():
            row(name, _mean(waits), "")
        least = [min(waits) for waits in zip(*fixed.values(), strict=True)]
        for seed in SEEDS:
            with bench.run(EXPERIMENT, f"seed={seed}") as run:
                waits = _play(folder, api.load_policy(finish(run).path).act)
            wins = sum(ours < theirs for ours, theirs in zip(waits, least, strict=True))
            row(f"the last policy of seed {seed}", _mean(waits), f"{wins} of {len(waits)}")


def _play(folder: Path, act: Callable[[Any], Any], **kwargs: Any) -> list[float]:
    """Returns the mean waiting in each unseen episode."""
    env = TrafficLight(options=_trip_options(folder), **kwargs)
    waits = []
    for seed in UNSEEN_EPISODES:
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            observation, _, _, is_over, _ = env.step(act(observation))
        waits.append(_waiting_s(folder))
    env.close()
    return waits


def _best_greens(folder: Path) -> tuple[int, ...]:
    """Returns the greens with the least waiting, on other episodes than those of the comparison."""

    def waiting_s(greens_s: tuple[int, ...]) -> float:
        task = Settings(additional=_write_plan(folder, greens_s), options=_trip_options(folder))
        total_s = 0.0
        for seed in PLANNING_EPISODES:
            simulation = Simulation([*task.sumo_options(), f"--seed={seed}"])
            simulation.connection.simulationStep(task.episode_seconds)
            simulation.close()
            total_s += _waiting_s(folder)
        return total_s

    return min(itertools.product(*GREENS_S), key=waiting_s)


def _write_plan(folder: Path, greens_s: tuple[int, ...]) -> Path:
    path = folder / "plan.add.xml"
    path.write_text(PLAN.format(*greens_s))
    return path


def _trip_options(folder: Path) -> list[str]:
    """Returns options for a record of every vehicle, so that none is left out by being held up for good."""
    return [
        f"--tripinfo-output={folder / 'trips.xml'}",
        "--tripinfo-output.write-unfinished=true",
        "--tripinfo-output.write-undeparted=true",
    ]


def _waiting_s(folder: Path) -> float:
    """Returns how long a vehicle of the last episode stood on average, in the net or for room in it."""
    trips = ElementTree.parse(folder / "trips.xml").iter("tripinfo")
    return statistics.fmean(
        float(trip.attrib["waitingTime"]) + float(trip.attrib["departDelay"]) for trip in trips
    )


def _mean(waits: list[float]) -> str:
    return f"{statistics.fmean(waits):.2f} ± {statistics.stdev(waits) / len(waits) ** 0.5:.2f}"
