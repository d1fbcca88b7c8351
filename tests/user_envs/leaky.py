"""Envs that are careless with a secret, that read data, and that leave files in /dev/shm."""

import ctypes
import os
import signal
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv


def is_due(name, once_there_is="run.json"):
    """Says so once, across processes, when a run in $MARKS has that file. So it never does in the probe."""
    mark = Path(os.environ["MARKS"], name)
    if mark.exists() or not any(mark.parent.rglob(once_there_is)):
        return False
    mark.touch()
    return True


class Careless(CartPoleEnv):
    """It prints its key, keeps it as state, and at one step raises an error that has it."""

    def __init__(self, fails=False):
        super().__init__()
        self.key = os.environ["SIM_KEY"]
        self.fails = fails
        print(f"level {os.environ['LEVEL']}, key {self.key} of {len(self.key)} characters")

    def step(self, action):
        if self.fails and is_due("failed"):
            raise PermissionError(f"{self.key} was not accepted")
        return super().step(action)

    def get_state(self):
        return {"key": self.key}

    def set_state(self, state):
        assert state["key"] == os.environ["SIM_KEY"]


class Planet(CartPoleEnv):
    """It reads its gravity from a file. With `doubles`, it changes that file after a checkpoint and dies."""

    def __init__(self, file, doubles=False):
        super().__init__()
        self.file = file
        self.doubles = doubles
        self.gravity = float(Path(file).read_text())

    def step(self, action):
        if self.doubles and is_due("doubled", "ckpt/100"):
            Path(self.file).write_text(str(2 * self.gravity))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Littering(CartPoleEnv):
    """At one step it makes files in /dev/shm in several ways, uses somebody else's, and is killed."""

    def __init__(self, prefix, kills_keeper=False):
        super().__init__()
        self.prefix = prefix
        self.kills_keeper = kills_keeper

    def step(self, action):
        if is_due("littered"):
            self.litter(Path("/dev/shm"), Path(os.environ["MARKS"]))
        return super().step(action)

    def litter(self, shm, marks):
        while not (marks / "theirs are made").exists():
            time.sleep(0.02)
        held = [(shm / f"{self.prefix}-theirs-{name}").open("r+b") for name in ("old", "new")]
        held.append(SharedMemory(f"{self.prefix}-own-segment", create=True, size=4096))
        (shm / f"{self.prefix}-own-file").write_text("closed at once")
        (shm / f"{self.prefix}-own-folder").mkdir()
        (shm / f"{self.prefix}-own-folder/inner").touch()
        ctypes.CDLL(None).creat(bytes(shm / f"{self.prefix}-own-from-c"), 0o600)
        notes = Path(os.environ["HARNESS_SHM_NOTES"])
        while not any(notes.rglob("*-own-from-c")):
            time.sleep(0.02)
        if self.kills_keeper:
            os.killpg(0, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
