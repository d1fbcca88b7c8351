"""Stores a release for tests/release: its source, and the runs, sweeps and pack that it writes.

Run it once for each release. What is already in the work folder is kept, so it can be run in parts.
"""

import argparse
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import archives
from bootstrap import ROOT

SOURCE = ["harness", "conf", "docker", "docs", "README.md", "hydra_plugins", "tests/inprocess.py"]
SMALL = [
    "runtime=local",
    "budget.memory=1GiB",
    "agent.hidden=[8]",
    "train.log_every_steps=50",
    "eval.every_steps=100",
    "eval.episodes=1",
    "eval.max_steps=20",
    "checkpoint.every_steps=100",
]
PICTURES = ["env=carla_stub", "env.kwargs.size=16", "agent.conv=[[4,4,4]]", "agent.conv_hidden=8"]
REPLAY = ["agent.learning_starts=50", "agent.batch_size=8", "replay.capacity=120"]
DQN = [*SMALL, "agent=dqn", *REPLAY]
PPO = [*SMALL, "agent=ppo", "agent.rollout_steps=96"]
SAC = [*SMALL, "agent=sac", *REPLAY]
SHORT_SWEEP = [*DQN, "env=cartpole", "train.steps=130", "sweep.memory=4GiB"]
# Later releases refuse these for a new run.
RETIRED = ["runtime.cpu_torch=true", "agent.priority_beta=1"]

# The command that makes each entry of runs/.
COMMANDS = {
    "pictures": [*DQN, *PICTURES, "train.envs=2", "train.steps=170", "run.name=pictures"],
    "rollout": [*PPO, "env=cartpole", "train.envs=3", "train.steps=150", "run.name=rollout"],
    "retired": [*SAC, *RETIRED, "env=pendulum", "train.steps=130", "run.name=retired"],
    "fork": ["fork", "runs/rollout", "seed=1", "train.steps=240", "run.name=fork"],
    "fork.pack.zip": ["pack", "runs/fork", "--output", "runs/fork.pack.zip"],
    "sweep": ["-m", *SHORT_SWEEP, "seed=1,2", "run.name=sweep"],
    "search": ["search", *SHORT_SWEEP, "search.trials=2", "search.grace_steps=130", "run.name=search"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("number", type=int, help="it writes tests/data/release-NUMBER.tar.xz")
    parser.add_argument("--work", type=Path, required=True, help="a folder to train in")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()

    source = options.work.resolve() / "source"
    runs = source.with_name("runs")
    if not source.exists():
        _unpack(options.commit, source)
    environment = os.environ | {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": "1"}
    for name in options.only:
        if not (runs / name).exists():
            command = [sys.executable, "-m", "harness", *COMMANDS[name]]
            subprocess.run(command, cwd=options.work, env=environment, check=True)

    missing = [name for name in COMMANDS if not (runs / name).exists()]
    if missing:
        print(f"Still to make: {', '.join(missing)}")
        return
    with tarfile.open(ROOT / f"tests/data/release-{options.number}.tar.xz", "w:xz") as stored:
        for folder in (source, runs):
            stored.add(folder, folder.name, filter=_without_leftovers)


def _unpack(commit: str, source: Path) -> None:
    source.parent.mkdir(parents=True, exist_ok=True)
    archive = source.with_suffix(".tar")
    subprocess.run(["git", "archive", "--output", str(archive), commit, *SOURCE], cwd=ROOT, check=True)
    archives.unpack(archive, source)


def _without_leftovers(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    is_leftover = member.name.endswith(("/reserve", ".log", "/tensorboard", "/__pycache__"))
    return None if is_leftover else member


if __name__ == "__main__":
    main()
