"""The plan's predicted peak against the real one."""

import subprocess
import time

from benchmarks.bench import LOADS, ON_GPU, Bench, finish, row
from driver import Run
from harness.util.units import MIB

# Each case's steps and overrides.
CASES = [
    (12000, "agent=dqn env=cartpole"),
    (3000, "agent=dqn env=cartpole agent.batch_size=1024"),
    (6000, "agent=dqn env=cartpole train.runners=2 train.envs=2"),
    (1500, "agent=dqn env=carla_stub"),
    (700, "agent=dqn env=carla_stub agent.batch_size=128"),
    (600, "agent=dqn env=carla_stub env.kwargs.size=150"),
    (1200, "agent=dqn env=carla_stub train.runners=2"),
    (1000, "+experiment=bench_pixels"),
    (1000, "agent=dqn env.id=loads:Noise-v0 env.kwargs.size=84"),
    (8192, "agent=ppo env=cartpole"),
    (8192, "agent=ppo env=pendulum agent.batch_size=512 train.envs=8"),
    (4096, "agent=ppo env=cartpole train.runners=2"),
    (2048, "agent=ppo env=carla_stub agent.epochs=2"),
    (2048, "agent=ppo env=carla_stub agent.epochs=2 agent.batch_size=256"),
    (1200, "agent=sac env=pendulum"),
    (450, "agent=sac env=pendulum agent.batch_size=1024"),
    (300, "agent=sac env=carla_stub env.kwargs.continuous=true agent.batch_size=32"),
    (1500, "agent=td3 env=pendulum"),
    (1000, "agent=td3 env.id=loads:Wide-v0 agent.batch_size=256 train.runners=1"),
    (300, "agent=td3 env=carla_stub env.kwargs.continuous=true agent.batch_size=64"),
    (4000, "agent=rllib agent.algorithm=PPO env=cartpole agent.config.train_batch_size_per_learner=500"),
    (1600, "agent=rllib agent.algorithm=DQN env=cartpole agent.config.evaluation_interval=3"),
]
GPU_CASES = [
    (1200, "agent=dqn env=carla_stub"),
    (2048, "agent=ppo env=carla_stub agent.epochs=2 agent.batch_size=512"),
    (450, "agent=sac env=pendulum agent.batch_size=1024"),
]
READ_GPU_S = 0.2
# For each agent, its env and the widths of three layers. The last gives about 100 million trained parameters.
SIZES = {
    "dqn": ("cartpole", (64, 1000, 7000)),
    "ppo": ("cartpole", (64, 1000, 5000)),
    "sac": ("pendulum", (64, 1000, 4000)),
    "td3": ("pendulum", (64, 1000, 4000)),
}


def accuracy(bench: Bench) -> None:
    row("case", "steps", "predicted, MiB", "real, MiB", "over")
    for steps, case in CASES:
        with bench.run("runtime=docker", *_overrides(steps, case)) as run:
            record = finish(run).record
        row(f"`{case}`", f"{steps:,}", *_beside(record["plan"]["predicted_peak_bytes"], record["peak_bytes"]))


def sizes(bench: Bench) -> None:
    row("agent", "layers", "predicted, MiB", "real, MiB", "over")
    for agent, (env, widths) in SIZES.items():
        for width in widths:
            with bench.run(*brief_run(agent, env, width)) as run:
                record = with_restart(run).record
            row(
                agent,
                f"3 x {width:,}",
                *_beside(record["plan"]["predicted_peak_bytes"], record["peak_bytes"]),
            )


def brief_run(agent: str, env: str, width: int) -> list[str]:
    """Returns the overrides of a few updates, evaluations, checkpoints and snapshots."""
    overrides = [
        f"agent={agent}",
        f"env={env}",
        f"agent.hidden=[{width},{width},{width}]",
        "agent.batch_size=8",
    ]
    overrides += ["train.steps=32", "checkpoint.every_steps=16", "checkpoint.snapshot_every_steps=24"]
    overrides += ["eval.every_steps=8", "eval.episodes=1", "eval.max_steps=3", "budget.memory=6GiB"]
    if agent == "ppo":
        return [*overrides, "agent.rollout_steps=8", "agent.epochs=1"]
    return [*overrides, "agent.learning_starts=8", "agent.update_every_steps=4"]


def with_restart(run: Run) -> Run:
    """Lets the run end, and then gives it more steps, which it takes from its checkpoint."""
    return finish(finish(run).resume("train.steps=48"))


def on_gpu(bench: Bench) -> None:
    """Measures the same on a machine with one GPU, which nothing else uses."""
    row("case", "predicted, MiB", "real, MiB", "over", "predicted on the GPU", "real", "over")
    for steps, case in GPU_CASES:
        with bench.run(*_overrides(steps, case), *ON_GPU) as run:
            used_bytes = 0
            while run.alive:
                if run.events("start"):
                    used_bytes = max(used_bytes, _gpu_used_bytes())
                time.sleep(READ_GPU_S)
            plan = finish(run).record["plan"]
            in_ram = _beside(plan["predicted_peak_bytes"], run.record["peak_bytes"])
        row(f"`{case}`", *in_ram, *_beside(plan["predicted_gpu_bytes"], used_bytes))


def _overrides(steps: int, case: str) -> list[str]:
    """Returns a case's overrides. Every run learns, checkpoints three times, and evaluates twice."""
    usual = [f"train.steps={steps}", f"checkpoint.every_steps={steps // 3}"]
    usual += [f"eval.every_steps={steps // 2}", "eval.episodes=2", "eval.max_steps=200"]
    if "ppo" not in case and "rllib" not in case:
        usual.append("agent.learning_starts=200")
    loads = LOADS if "loads:" in case else []
    return [*loads, *case.split(), *usual]


def _beside(predicted_bytes: int, real_bytes: int) -> list[str]:
    over = predicted_bytes / real_bytes - 1
    return [f"{predicted_bytes / MIB:,.0f}", f"{real_bytes / MIB:,.0f}", f"{over:+.1%}"]


def _gpu_used_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout) * MIB
