"""What the tuned presets score and how soon, and two puzzles that need masks, memory or hindsight."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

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
        verdict = "at the mark" if mean >= mark else "within its error" if mean + error >= mark else "MISSED"
        shown = ", ".join(f"{each:.4g}" for each in means)
        row(name, f"{steps:,} of {most_steps:,}", mark, f"{mean:.4g} ± {error:.2g}", shown, verdict)


def race(bench: Bench, *names: str) -> None:
    """A run is exact, so a first one finds the step at which the mark is reached, and a second is timed."""
    for name in names or RACES:
        mark = MARKS[name][0]
        every = RACES.get(name, 0)
        ours = []
        theirs = []
        if not every:
            raise SystemExit(f"The Zoo's settings are here only for {', '.join(RACES)}.")
        for seed in range(bench.repeats):
            preset = f"+experiment=tuned_{name}", f"seed={seed}"
            until = f"callbacks=[{{_target_: harness.rl.StopAtReturn, target: {mark}}}]"
            with bench.run(*preset, until, f"eval.every_steps={every}", f"eval.episodes={EPISODES}") as run:
                steps = finish(run).record["steps"]
                has_reached = bool(run.record["end_reason"])
            began = time.perf_counter()
            with bench.run(*preset, "eval.every_steps=0", f"train.steps={steps}") as run:
                first, *_, last = finish(run).events("start", "checkpoint")
                ours.append((steps, has_reached, last["time"] - first["time"], time.perf_counter() - began))
            began = time.perf_counter()
            *found, evaluating_s = json.loads(python("-m", "benchmarks.peers.zoo", name, seed, mark, every))
            theirs.append((*found, time.perf_counter() - began - evaluating_s))
        cells = []
        for results in (ours, theirs):
            cells += [", ".join(f"{each[0]:,}{'' if each[1] else ' (never)'}" for each in results)]
            cells += [spread([each[2] for each in results], 1)]
        row(
            name, *cells, *(ratio(*([each[at] for each in side] for side in (ours, theirs))) for at in (2, 3))
        )


def puzzles(bench: Bench) -> None:
    for task, *settings in [
        (DOORS, "env.action_mask=true", "agent.recurrent=lstm"),
        (DOORS, "env.action_mask=true", "agent.recurrent=gru"),
        (DOORS, "env.action_mask=true"),
        (DOORS, "agent.recurrent=lstm"),
        (BITS, "agent.hindsight=future"),
        (BITS, "agent.hindsight=null"),
    ]:
        means, _ = over_seeds(bench, bench.repeats, *task, *map(str, settings))
        row(" ".join(map(str, settings)), ", ".join(f"{each:.2f}" for each in means))


def over_seeds(
    bench: Bench, count: int, *overrides: str, episodes: int = EPISODES
) -> tuple[list[float], int]:
    """The last policy's mean return for each seed from 0, and a run's steps."""

    def score(seed: int) -> tuple[float, int]:
        with bench.run(*overrides, f"seed={seed}") as run:
            found = answer("eval", finish(run).path, "--episodes", episodes, "--json")
            return found["mean_return"], found["step"]

    with ThreadPoolExecutor(RUNS_AT_ONCE) as beside:  # Timing does not move a result.
        means, steps = zip(*beside.map(score, range(count)), strict=True)
    return list(means), max(steps)
