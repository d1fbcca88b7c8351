"""Prints the weights that short runs end with, under whichever harness is first on the path.

Its arguments are a JSON list of cases, and then overrides for them all.
"""

import json
import sys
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
    "global streams through rllib": [
        *SOON,
        "env=gym",
        "env.id=shapes:GlobalRandom",
        "train.envs=2",
        "agent.activation=elu",
    ],
    "ppo": [*PPO, "env=cartpole", "train.envs=3"],
    "ppo, continuous": [*PPO, "env=pendulum"],
    "sac": ["agent=sac", *SOON, "env=pendulum"],
    "td3": ["agent=td3", *SOON, "env=pendulum"],
}

if __name__ == "__main__":
    found = {}
    for name in json.loads(sys.argv[1]):
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(Path(folder), *CASES[name], *sys.argv[2:], "train.steps=300").train()
            found[name] = trainer.result[0][:16]
    print(json.dumps(found))
