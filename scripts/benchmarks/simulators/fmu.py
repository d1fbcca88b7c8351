"""The FMU's water tanks: their bare steps, and the shipped config beside a constant input."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize

from benchmarks.bench import Bench, finish, row
from harness import api
from harness.envs.simulators.fmu import Fmu, controller, tanks

OVERRIDES = ["env=fmu"]
STEP_S = 2.0
EPISODE_STEPS = 200
TURN_STEPS = 100 * EPISODE_STEPS
EXPERIMENT = "+experiment=tuned_td3_fmu"
SEEDS = (0, 1, 2)
# The env's own seeds. A run draws those of its episodes from 2**31, so it has hardly met these.
UNSEEN_EPISODES = range(1000, 1020)


def action(step: int) -> list[float]:
    return [step % 7 / 6, step % 5 / 4]


def bare_steps(count: int) -> float:
    """Returns the seconds for so many steps through FMPy alone, with no observation array and no reward."""
    import fmpy

    actions = [action(step) for step in range(count)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = fmpy.extract(tanks.build(Path(scratch)), Path(scratch, "unpacked"))
        description = fmpy.read_model_description(folder)
        inputs, outputs = (
            [each.valueReference for each in description.modelVariables if each.causality == causality]
            for causality in ("input", "output")
        )
        fmu = fmpy.instantiate_fmu(str(folder), description)
        began = time.perf_counter()
        for step in range(count):
            if step % EPISODE_STEPS == 0:
                fmu.reset()
                fmu.setupExperiment()
                fmu.enterInitializationMode()
                fmu.exitInitializationMode()
            fmu.setReal(inputs, actions[step])
            fmu.doStep(step % EPISODE_STEPS * STEP_S, STEP_S)
            fmu.getReal(outputs)
        seconds = time.perf_counter() - began
        fmu.freeInstance()
    return seconds


def compare(bench: Bench) -> None:
    """Prints the returns on the same unseen episodes. The constant is the best for those very episodes."""
    row("pumps", "return", "episodes with more than the constant input")
    env = Fmu()
    found = optimize.minimize(
        lambda pumps: -sum(_play(env, lambda _: pumps)), [0.5, 0.5], method="Nelder-Mead", tol=0.01
    )
    constant = _play(env, lambda _: found.x)
    row(f"the best constant input, {found.x[0]:.2f} and {found.x[1]:.2f}", _mean(constant), "")

    def show(name: str, act: Callable[[np.ndarray], Any]) -> None:
        returns = _play(env, act)
        wins = sum(ours > theirs for ours, theirs in zip(returns, constant, strict=True))
        row(name, _mean(returns), f"{wins} of {len(returns)}")

    show("`controller`", controller)
    for seed in SEEDS:
        with bench.run(EXPERIMENT, f"seed={seed}") as run:
            show(f"the last policy of seed {seed}", api.load_policy(finish(run).path).act)
    env.close()


def _play(env: Fmu, act: Callable[[np.ndarray], Any]) -> list[float]:
    """Returns the return of each unseen episode."""
    returns = []
    for seed in UNSEEN_EPISODES:
        observation, _ = env.reset(seed=seed)
        total = 0.0
        for _ in range(EPISODE_STEPS):
            observation, reward, *_ = env.step(act(observation))
            total += reward
        returns.append(total)
    return returns


def _mean(returns: list[float]) -> str:
    return f"{statistics.fmean(returns):.1f} ± {statistics.stdev(returns) / len(returns) ** 0.5:.1f}"
