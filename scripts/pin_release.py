"""Stores a release for tests/release: its source, and folders that it wrote. Run it once for each format."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from bootstrap import ROOT

SOURCE = ["harness", "conf", "hydra_plugins", "tests/inprocess.py"]
SMALL = ["runtime=local", "budget.memory=1GiB", "agent.hidden=[8]", "train.log_every_steps=50"]
SMALL += ["eval.every_steps=100", "eval.episodes=1", "eval.max_steps=20", "checkpoint.every_steps=100"]
PICTURES = ["env=carla_stub", "env.kwargs.size=16", "agent.conv=[[4,4,4]]", "agent.conv_hidden=8"]
DQN = ["agent=dqn", "agent.learning_starts=50", "agent.batch_size=8", "replay.capacity=120"]
FOLDERS = {
    "pictures": [*DQN, *PICTURES, "train.envs=2", "train.steps=170"],
    "rollout": ["agent=ppo", "env=cartpole", "agent.rollout_steps=96", "train.envs=3", "train.steps=150"],
    "sweep": ["-m", *DQN, "env=cartpole", "seed=1,2", "train.steps=130", "sweep.memory=4GiB"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("format", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        source, runs = Path(scratch, "source"), Path(scratch, "runs")
        with (archive := Path(scratch, "source.tar")).open("wb") as file:
            subprocess.run(["git", "archive", options.commit, *SOURCE], cwd=ROOT, stdout=file, check=True)
        shutil.unpack_archive(archive, source, filter="data")
        environment = os.environ | {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": "1"}
        for name, overrides in FOLDERS.items():
            command = [sys.executable, "-m", "harness", *SMALL, *overrides, f"run.name={name}"]
            subprocess.run(command, cwd=scratch, env=environment, check=True)
        with tarfile.open(ROOT / f"tests/data/release-{options.format}.tar.xz", "w:xz") as stored:
            for folder in (source, runs):
                stored.add(folder, folder.name, filter=_without_leftovers)


def _without_leftovers(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith(("/reserve", ".log", "/tensorboard")) else member


if __name__ == "__main__":
    main()
