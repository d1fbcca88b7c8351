"""What the tuned presets score and how soon, and two puzzles that need masks, memory or hindsight."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.bench import Bench, answer, finish, python, ratio, row, spread
from bootstrap import ROOT

RUNS_AT_ONCE = 2
SEEDS = 5
EPISODES = 100
# The RL Baselines3 Zoo's published scores, and the steps that it took for each.
MARKS = {
    "dqn_cartpole": (500, 50_000),
    "dqn_acrobot": (-77, 100_000),
    "dqn_mountaincar": (-101, 120_000),
    "dqn_lunarlander": (154, 100_000),
    "ppo_cartpole": (500, 100_000),
    "ppo_cartpole_novel": (500, 100_000),
    "ppo_pendulum": (-172, 100_000),
    "ppo_doorkey": (0.96, 100_000),
    "ppo_lunarlander": (242, 1_000_000),
    "ppo_hopper": (2410, 1_000_000),
    "sac_pendulum": (-157, 20_000),
    "sac_mountaincar_continuous": (95, 50_000),
    "td3_pendulum": (-152, 20_000),
}
# How many steps lie between two evaluations, in a race.
RACES = {"ppo_cartpole": 2560, "dqn_cartpole": 2560, "sac_pendulum": 1000, "td3_pendulum": 1000}
PUZZLE = ["env=gym", f"env.code={ROOT / 'examples'}", "eval.every_steps=0"]
DOORS = [*PUZZLE, "agent=ppo", "env.id=puzzles:Doors", "train.envs=16", "agent.lr=0.002", "train.steps=16384"]
BITS = [*PUZZLE, "agent=dqn", "env.id=puzzles:BitFlip", "agent.gamma=0.9", "agent.hidden=[256]"]
BITS += ["agent.batch_size=128", "agent.lr=0.001", "agent.prioritized=false", "train.steps=20000"]


def scores(bench: Bench, *names: str) -> None:
    for name in names or MARKS:
        means, steps = over_seeds(bench, SEEDS, f"+experiment=tuned_{name}", "eval.every_steps=0")
        mean = statistics.fmean(means)
        error = statistics.stdev(means) / SEEDS**0.5
        mark, most_steps = MARKS[name]
        if mean >= mark:
            verdict = "at the mark"
        elif mean + error >= mark:
            verdict = "within its error"
        else:
            verdict = "MISSED"
        shown = ", ".join(f"{each:.4g}" for each in means)
        row(name, f"{steps:,} of {most_steps:,}", mark, f"{mean:.4g} ± {error:.2g}", shown, verdict)


class Attempt(NamedTuple):
    """One seed's way to the mark."""

    steps: int
    has_reached: bool
    training_s: float
    whole_s: float  # with the start, and without evaluations


def race(bench: Bench, *names: str) -> None:
    """Times the harness and Stable-Baselines3 until each reaches the Zoo's mark."""
    for name in names or RACES:
        if name not in RACES:
            raise SystemExit(f"The Zoo's settings are here only for {', '.join(RACES)}.")
        ours = []
        theirs = []
        for seed in range(bench.repeats):
            ours.append(_our_attempt(bench, name, seed))
            theirs.append(_their_attempt(name, seed))
        cells = []
        for attempts in (ours, theirs):
            cells.append(", ".join(map(_steps_shown, attempts)))
            cells.append(spread([each.training_s for each in attempts], 1))
        cells.append(ratio([each.training_s for each in ours], [each.training_s for each in theirs]))
        cells.append(ratio([each.whole_s for each in ours], [each.whole_s for each in theirs]))
        row(name, *cells)


def _our_attempt(bench: Bench, name: str, seed: int) -> Attempt:
    """Finds the step at which a run reaches the mark, and times a second run, which is the same, to there."""
    mark, _ = MARKS[name]
    preset = [f"+experiment=tuned_{name}", f"seed={seed}"]
    until = f"callbacks=[{{_target_: harness.rl.StopAtReturn, target: {mark}}}]"
    with bench.run(*preset, until, f"eval.every_steps={RACES[name]}", f"eval.episodes={EPISODES}") as run:
        steps = finish(run).record["steps"]
        has_reached = bool(run.record["end_reason"])
    began = time.perf_counter()
    with bench.run(*preset, "eval.every_steps=0", f"train.steps={steps}") as run:
        first, *_, last = finish(run).events("start", "checkpoint")
        return Attempt(steps, has_reached, last["time"] - first["time"], time.perf_counter() - began)


def _their_attempt(name: str, seed: int) -> Attempt:
    mark, _ = MARKS[name]
    began = time.perf_counter()
    output = python("-m", "benchmarks.peers.zoo", name, seed, mark, RACES[name])
    steps, has_reached, training_s, evaluating_s = json.loads(output)
    return Attempt(steps, has_reached, training_s, time.perf_counter() - began - evaluating_s)


def _steps_shown(attempt: Attempt) -> str:
    return f"{attempt.steps:,}" if attempt.has_reached else f"{attempt.steps:,} (never)"


def puzzles(bench: Bench) -> None:
    for task, *settings in [
        (DOORS, "env.action_mask=true", "agent.recurrent=lstm"),
        (DOORS, "env.action_mask=true", "agent.recurrent=gru"),
        (DOORS, "env.action_mask=true"),
        (DOORS, "env.action_mask=false", "agent.recurrent=lstm"),
        (BITS, "agent.hindsight=future"),
        (BITS, "agent.hindsight=null"),
    ]:
        means, _ = over_seeds(bench, bench.repeats, *task, *map(str, settings))
        row(" ".join(map(str, settings)), ", ".join(f"{each:.2f}" for each in means))


def over_seeds(
    bench: Bench, count: int, *overrides: str, episodes: int = EPISODES
) -> tuple[list[float], int]:
    """Returns the last policy's mean return for each seed from 0, and a run's steps."""

    def score(seed: int) -> tuple[float, int]:
        with bench.run(*overrides, f"seed={seed}") as run:
            found = answer("eval", finish(run).path, "--episodes", episodes, "--json")
            return found["mean_return"], found["step"]

    with ThreadPoolExecutor(RUNS_AT_ONCE) as beside:  # Timing does not move a result.
        means, steps = zip(*beside.map(score, range(count)), strict=True)
    return list(means), max(steps)
