"""What the agents learn, and the loads that the harness was made to carry."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import gymnasium
import numpy as np

from benchmarks.bench import LOADS, Bench, answer, finish
from benchmarks.presets import over_seeds
from driver import Run
from harness.storage.folder import RunFolder
from harness.util import seeds
from harness.util.units import show_bytes

RUNS_AT_ONCE = 2
DRIVING_EPISODES = 20
# Each agent's env, steps, and the mean return over 50 episodes that it should reach.
MARKS = {
    "dqn": ("cartpole", 50_000, 475),
    "ppo": ("cartpole", 100_000, 475),
    "sac": ("pendulum", 20_000, -200),
    "td3": ("pendulum", 20_000, -200),
}
# What each row turns off in the preset dqn_driving.
DQN_OPTIONS: dict[str, list[str]] = {
    "quantiles and shifts": [],
    "quantiles": ["agent.random_shifts=0"],
    "shifts": ["agent.quantiles=null"],
    "neither": ["agent.quantiles=null", "agent.random_shifts=0"],
}
TD7_MARK = 15_031  # its paper's mean return on HalfCheetah-v4 after 300,000 steps
TD7_TOLERANCE = 0.1
TD7_TIMEOUT_S = 24 * 3600
OTHERS_ENVS = {
    "Pong": ["agent=dqn", "env=atari"],
    "highway-env": ["agent=ppo", "env=gym", "env.id=highway_env:highway-fast-v0", "env.pip=[highway-env]"],
    "MuJoCo": ["agent=sac", "env=gym", "env.id=Hopper-v5", "env.pip=[mujoco,imageio]"],
}


def main(bench: Bench) -> None:
    """Times the main command with its defaults and probe, and scores it beside the car with no learning."""
    for seed in range(bench.repeats):
        _drive(bench, "agent=dqn", "env=carla_stub", f"seed={seed}")
    _print_baselines(continuous=False)


def driving(bench: Bench) -> None:
    _drive(bench, "agent=ppo", "env=carla_stub")
    _print_baselines(continuous=False)


def pictures(bench: Bench) -> None:
    """Scores SAC and TD3 at the wheel."""
    for agent in ("sac", "td3"):
        preset = f"+experiment={agent}_driving", "eval.every_steps=0"
        means, steps = over_seeds(bench, bench.repeats, *preset, episodes=DRIVING_EPISODES)
        print(f"{agent}, {steps:,} steps: {', '.join(f'{each:.0f}' for each in means)} m", flush=True)
    _print_baselines(continuous=True)


def dqn_options(bench: Bench) -> None:
    """Scores DQN with quantiles and shifts, and without, after half of the main job's steps."""
    preset = "+experiment=dqn_driving", "eval.every_steps=0"
    for name, overrides in DQN_OPTIONS.items():
        means, steps = over_seeds(bench, bench.repeats, *preset, *overrides, episodes=DRIVING_EPISODES)
        print(f"{name}, {steps:,} steps: {', '.join(f'{each:.0f}' for each in means)} m", flush=True)


def td7(bench: Bench) -> None:
    """Trains TD7 on HalfCheetah with one seed, which takes hours, and compares it with its paper."""
    with bench.run("+experiment=td7_halfcheetah") as run:
        run.wait(TD7_TIMEOUT_S)
        steps = finish(run).record["steps"]
        mean = _evaluate(run, 20)
    verdict = "at the mark" if mean >= (1 - TD7_TOLERANCE) * TD7_MARK else "MISSED"
    print(f"td7, {steps:,} steps: {mean:,.0f}, or {mean / TD7_MARK:.0%} of {TD7_MARK:,}; {verdict}")


def learning(bench: Bench, agent: str, *overrides: str) -> None:
    env, steps, mark = MARKS[agent]

    def final_return(seed: int) -> float:
        job = f"agent={agent}", f"env={env}", f"train.steps={steps}", f"seed={seed}"
        with bench.run(*job, *overrides) as run:
            return _evaluate(finish(run), 50)

    with ThreadPoolExecutor(RUNS_AT_ONCE) as beside:  # Timing does not move a result.
        returns = list(beside.map(final_return, range(5)))
    shown = ", ".join(f"{each:.0f}" for each in returns)
    reached = sum(each >= mark for each in returns)
    print(f"{' '.join([agent, *overrides])} on {env}: {shown}; {reached} of 5 reach {mark}", flush=True)


def overlap(bench: Bench, *agents: str) -> None:
    """Shows what each agent learns with overlap and without, from the same seeds."""
    for agent, on in product(agents or MARKS, ("false", "true")):
        learning(bench, agent, f"train.overlap={on}")


def laptop(bench: Bench) -> None:
    """Stores 50,000 steps of four stacked 300x300 frames under 3 GiB, then learns on them for 400 steps."""
    load = ["env.kwargs.size=300", "env.frame_stack=4", "budget.memory=3GiB", "replay.capacity=50000"]
    load += ["agent.learning_starts=50000", "train.steps=50400", "eval.every_steps=0"]
    for name, env in {
        "carla_stub": ["env=carla_stub"],
        "noise": [*LOADS, "env.id=loads:Noise-v0"],
    }.items():
        with bench.run(*env, *load) as run:
            print(f"{name}: {_costs(finish(run))}")


def wide(bench: Bench) -> None:
    """Kills TD3 as it learns from five million steps of replay under 2 GiB, then resumes and verifies it."""
    load = ["agent=td3", *LOADS, "env.id=loads:Wide-v0", "budget.memory=2GiB", "replay.capacity=5e6"]
    load += ["agent.learning_starts=5e6", "train.steps=5004000", "checkpoint.every_steps=250050"]
    with bench.run(*load, "eval.every_steps=0") as run:
        run.until(lambda: run.record.get("steps", 0) > 5_001_500, timeout_s=7200, every_s=0.5)
        for worker in run.workers():
            worker.kill()
        run.end()
        finish(run.resume())
        print(f"resumed at step {run.events('resume')[0]['step']:,}; {_costs(run)}")
        print(f"verify: {answer('verify', run.path, '--json')}")


def others(bench: Bench) -> None:
    """Trains on envs from other projects, in containers, from a config alone."""
    for name, overrides in OTHERS_ENVS.items():
        with bench.run(*overrides, "runtime=docker", "train.steps=1100") as run:
            print(f"{name}: {_costs(finish(run))}; exact: {run.record['exact']}")


def _drive(bench: Bench, *overrides: str) -> None:
    start = time.monotonic()
    with bench.run(*overrides) as run:
        finish(run)
        print(f"{' '.join(overrides)}: {time.monotonic() - start:.0f} s; {_costs(run)}")
        print(f"  {_evaluate(run, DRIVING_EPISODES):.1f} m; exact: {run.record['exact']}")


def _evaluate(run: Run, episodes: int) -> float:
    return answer("eval", run.path, "--episodes", episodes, "--json")["mean_return"]


def _costs(run: Run) -> str:
    record = run.record
    plan = record["plan"]
    memory = f"peak {show_bytes(record['peak_bytes'])} (predicted {show_bytes(plan['predicted_peak_bytes'])})"
    disk = f"disk {show_bytes(RunFolder(run.path).disk_bytes())} (at worst {show_bytes(plan['disk_bytes'])})"
    faults = f"{record['restarts']} restarts, {len(run.events('oom'))} OOMs"
    return f"{record['steps']:,} steps in {plan['runtime']}, {memory}, {disk}, {faults}"


def _print_baselines(*, continuous: bool) -> None:
    """Prints how far random play and the best constant action drive, on the roads of seed 0's evaluation."""
    env = gymnasium.make("harness.envs.driving:CarlaStub-v0", size=16, continuous=continuous)
    env.action_space.seed(0)

    def metres(policy: Callable[[], Any]) -> float:
        totals = []
        for episode in range(DRIVING_EPISODES):
            env.reset(seed=seeds.of_episode(0, seeds.Stream.TEST, 0, episode))
            total = 0.0
            done = False
            while not done:
                _, reward, terminated, truncated, _ = env.step(policy())
                total += float(reward)
                done = terminated or truncated
            totals.append(total)
        return statistics.fmean(totals)

    constants = product((0.15, 0.3, 0.6, 1), np.linspace(-0.2, 0.2, 11)) if continuous else range(29)
    best = max(metres(partial(np.array, action)) for action in constants)
    kind = "continuous" if continuous else "discrete"
    print(f"{kind} actions: random play {metres(env.action_space.sample):.1f} m, best constant {best:.1f} m")
