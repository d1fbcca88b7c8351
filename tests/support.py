"""What many tests share."""

import os
import subprocess
import sys
from pathlib import Path

from bootstrap import ROOT

ENVS = Path(__file__).parent / "user_envs"
# A small DQN that updates often enough for any lost state to show in its weights.
QUICK = [
    "agent.hidden=[16]",
    "agent.learning_starts=100",
    "agent.target_every_steps=70",
    "replay.capacity=1000",
]
QUICK += ["agent.epsilon=[[0,1],[600,0.1]]", "train.log_every_steps=250"]
CARTPOLE = [*QUICK, "env=cartpole", "train.steps=600", "checkpoint.every_steps=200"]


def harness(*arguments, **options):
    """Runs the command line in a process of its own."""
    command = [sys.executable, "-m", "harness", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("environment", {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=500, **options)


def troubled(**kwargs):
    return [
        *QUICK,
        "env=gym",
        f"env.code={ENVS}",
        "env.id=troubled:Troubled-v0",
        *keyed("env.kwargs", kwargs),
    ]


def keyed(prefix, values):
    return [f"{prefix}.{key}={value}" for key, value in values.items()]


def flip(path, offset=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 4
    path.write_bytes(content)
