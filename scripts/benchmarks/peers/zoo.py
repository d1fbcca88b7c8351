"""`python -m benchmarks.peers.zoo PRESET SEED MARK EVERY_STEPS` trains Stable-Baselines3 with the settings
that the RL Baselines3 Zoo has for that task, until an evaluation reaches the mark.

It prints the steps taken, whether it got there, and its seconds in training and in evaluations.
"""

import json
import sys
import time
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from harness.util import seeds

EPISODES = 100
# Each task's env, number of envs, steps and settings.
ZOO: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "dqn_cartpole": ("CartPole-v1", 1, 50_000, {
        "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000,
        "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128,
        "exploration_fraction": 0.16, "exploration_final_eps": 0.04, "net_arch": [256, 256],
    }),
    "ppo_cartpole": ("CartPole-v1", 8, 100_000, {
        "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20,
        "learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left,
    }),
    "sac_pendulum": ("Pendulum-v1", 1, 20_000, {"learning_rate": 1e-3}),
    "td3_pendulum": ("Pendulum-v1", 1, 20_000, {
        "gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000, "learning_rate": 1e-3,
        "train_freq": (1, "episode"), "gradient_steps": -1,
        "action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1)), "net_arch": [400, 300],
    }),
}  # fmt: skip


class UntilMark(BaseCallback):
    """Stops at the mark. It plays the episodes that the harness's evaluation plays for this seed."""

    def __init__(self, env_id: str, seed: int, mark: float, every_steps: int) -> None:
        super().__init__()
        self.envs = [gymnasium.make(env_id) for _ in range(EPISODES)]
        self.seed = seed
        self.mark = mark
        self.every_steps = every_steps
        self.has_reached = False
        self.taken_s = 0.0

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every_steps < self.model.n_envs:
            began = time.perf_counter()
            self.has_reached = self.mean_return() >= self.mark
            self.taken_s += time.perf_counter() - began
        return not self.has_reached

    def mean_return(self) -> float:
        seen = {
            env: env.reset(seed=seeds.derive(self.seed, seeds.Stream.EVALUATION, episode))[0]
            for episode, env in enumerate(self.envs)
        }
        total = 0.0
        while seen:
            actions, _ = self.model.predict(np.array(list(seen.values())), deterministic=True)
            steps = {env: env.step(action) for env, action in zip(seen, actions, strict=True)}
            total += sum(float(step[1]) for step in steps.values())
            seen = {env: step[0] for env, step in steps.items() if not (step[2] or step[3])}
        return total / EPISODES


if __name__ == "__main__":
    name, seed, mark, every_steps = sys.argv[1:]
    env_id, envs, steps, settings = ZOO[name]
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    policy = {"net_arch": settings.pop("net_arch", None), "optimizer_kwargs": {"fused": True}}
    if name.startswith("ppo"):
        policy["optimizer_kwargs"] |= {"eps": 1e-5}  # its default, which these arguments would replace
    kind = getattr(stable_baselines3, name.partition("_")[0].upper())
    model = kind(
        "MlpPolicy",
        make_vec_env(env_id, envs),
        policy_kwargs=policy,
        seed=int(seed),
        device="cpu",
        **settings,
    )
    until = UntilMark(env_id, int(seed), float(mark), int(every_steps))
    began = time.perf_counter()
    model.learn(steps, until, log_interval=None)
    training_s = time.perf_counter() - began - until.taken_s
    print(json.dumps([model.num_timesteps, until.has_reached, training_s, until.taken_s]))
