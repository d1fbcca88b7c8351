"""Prints the weights that short runs end with, under whichever harness is first on the path."""

import json
import tempfile
from pathlib import Path

from tests.inprocess import Trainer

SOON = ["agent.hidden=[16]", "agent.learning_starts=100", "agent.batch_size=16"]
PPO = ["agent=ppo", "agent.rollout_steps=96", "agent.epochs=2"]
CASES = {
    "dqn": [*SOON, "env=cartpole", "train.envs=2", "agent.normalize_rewards=true"],
    "dqn through rllib": [*SOON, "env=cartpole", "agent.activation=elu"],
    "dqn on pictures": [*SOON, "env=carla_stub", "env.kwargs.size=24", "env.clip_reward=true"],
    "global streams": [*SOON, "env=gym", "env.id=shapes:GlobalRandom", "train.envs=2"],
    "ppo": [*PPO, "env=cartpole", "train.envs=3"],
    "ppo, continuous": [*PPO, "env=pendulum"],
    "sac": ["agent=sac", *SOON, "env=pendulum"],
    "td3": ["agent=td3", *SOON, "env=pendulum"],
}

if __name__ == "__main__":
    found = {}
    for name, overrides in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            found[name] = Trainer(Path(folder), *overrides, "train.steps=300").train().result[0][:16]
    print(json.dumps(found))
