"""The plan's predicted peak against the real one, in Docker."""

from benchmarks.bench import LOADS, Bench, finish, row
from harness.units import MIB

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


def accuracy(bench: Bench) -> None:
    """Every run learns, checkpoints three times, and evaluates twice."""
    row("case", "steps", "predicted, MiB", "real, MiB", "over")
    for steps, case in CASES:
        usual = ["runtime=docker", f"train.steps={steps}", f"checkpoint.every_steps={steps // 3}"]
        usual += [f"eval.every_steps={steps // 2}", "eval.episodes=2", "eval.max_steps=200"]
        usual += ["agent.learning_starts=200"] * ("ppo" not in case and "rllib" not in case)
        with bench.run(*LOADS * ("loads:" in case), *case.split(), *usual) as run:
            record = finish(run).record
        predicted, real = record["plan"]["predicted_peak_bytes"], record["peak_bytes"]
        row(
            f"`{case}`",
            f"{steps:,}",
            f"{predicted / MIB:,.0f}",
            f"{real / MIB:,.0f}",
            f"{predicted / real - 1:+.1%}",
        )
