"""What demonstrations save, and what is learned from data alone. All returns are on the same episodes."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium

from benchmarks.bench import Bench, finish, row
from harness import api
from harness.envs.simulators.fmu import Fmu, controller

SEEDS = (0, 1, 2)
UNSEEN_EPISODES = range(10**6, 10**6 + 20)
NO_EVALUATION = "eval.every_steps=0"
PLAIN_STEPS = (5000, 10000, 20000, 30000)
# The last 10,000 of its 20,000 steps, by which it has learned the task.
PENDULUM_DATA = ["+experiment=tuned_td3_pendulum", "seed=100", "replay.capacity=10000"]
OFFLINE = ["env=pendulum", "budget=small", "agent.hidden=[64,64]", "train.offline=true", "train.steps=5000"]


def demonstrations(bench: Bench) -> None:
    """Prints the tanks' returns without and with demonstrations. The score is the last mean without."""
    env = Fmu()
    plain: dict[int, list[float]] = {steps: [] for steps in PLAIN_STEPS}
    for seed in SEEDS:
        overrides = ["+experiment=tuned_td3_fmu", f"seed={seed}", "checkpoint.snapshot_every_steps=5000"]
        with bench.run(*overrides, NO_EVALUATION) as run:
            finish(run)
            for steps, returns in plain.items():
                returns.append(_return_of(run.path, env, steps))
    score = statistics.fmean(plain[PLAIN_STEPS[-1]])

    def show(name: str, steps: int, returns: list[float]) -> None:
        reached = sum(each >= score for each in returns)
        row(name, f"{steps:,}", _listed(returns), f"{reached} of {len(returns)}")

    row("config", "the simulator's steps", "return of each seed", f"seeds at {score:.1f} or more")
    for steps, returns in plain.items():
        show("`tuned_td3_fmu`", steps, returns)
    returns = []
    for seed in SEEDS:
        with bench.run("+experiment=demonstrated_td3_fmu", f"seed={seed}", NO_EVALUATION) as run:
            returns.append(_return_of(finish(run).path, env))
            steps = run.record["steps"]
    show("`demonstrated_td3_fmu`", steps, returns)
    row("the controller itself", "", _listed([_mean_return(env, controller)]), "")
    env.close()


def offline(bench: Bench, *agents: str) -> None:
    """Prints what is learned on Pendulum from a trained policy's steps, with and without imitation."""
    env = gymnasium.make("Pendulum-v1")
    row("policy", "return of each seed")
    with bench.run(*PENDULUM_DATA, NO_EVALUATION) as source:
        row("the one that made the data", _listed([_return_of(finish(source).path, env)]))
        data = f"replay.start_from={api.export(source.path, format='minari').path}"
        for agent in agents:
            for imitation in ("auto", "0"):
                settings = [f"agent={agent}", f"agent.imitation={imitation}"]
                returns = []
                for seed in SEEDS:
                    with bench.run(*OFFLINE, data, *settings, f"seed={seed}", NO_EVALUATION) as run:
                        returns.append(_return_of(finish(run).path, env))
                row(f"`{' '.join(settings)}`", _listed(returns))


def _return_of(path: Path, env: gymnasium.Env[Any, Any], step: int | None = None) -> float:
    return _mean_return(env, api.load_policy(path, step=step).act)


def _mean_return(env: gymnasium.Env[Any, Any], act: Callable[[Any], Any]) -> float:
    total = 0.0
    for seed in UNSEEN_EPISODES:
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total += float(reward)
            is_over = terminated or truncated
    return total / len(UNSEEN_EPISODES)


def _listed(returns: list[float]) -> str:
    return ", ".join(f"{each:,.1f}" for each in returns)
