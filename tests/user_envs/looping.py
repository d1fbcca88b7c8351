"""Simulators that own the loop."""

import ctypes
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from pyenergyplus.api import EnergyPlusAPI

from harness.envs import ExternalEnv
from harness.envs.simulators.energyplus import engine

LIBC = ctypes.CDLL(None)


class Tank(ExternalEnv):
    """Draws on every kind of stream, also as its loop ends, and remembers how that went."""

    def __init__(self, steps=30):
        self.steps = steps
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gymnasium.spaces.Discrete(2)
        self.drift = 0.0

    def simulate(self, seed):
        level = np.float32([self.np_random.normal(), self.drift])
        try:
            for step in range(self.steps):
                action = self.exchange(level, -abs(level[0]), {"step": step})
                self.advance()
                level[0] += action - 0.5 + 0.1 * (random.random() + np.random.normal())
                if abs(level[0]) > 2:
                    break
            return level, -abs(level[0])
        finally:
            self.drift = 0.5 * self.drift + float(level[0]) + random.random() + np.random.rand()
            self.action_space.sample()

    def advance(self):
        pass


class Sorter(ExternalEnv):
    """Its loop is C's qsort, which calls back for each comparison and sees no exception."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size=8, rounds=1, bug_at=None):
        self.size = size
        self.rounds = rounds
        self.bug_at = bug_at
        self.has_returned = False

    def simulate(self, seed):
        calls = np.zeros(1, np.float32)

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        def compare(first, second):
            calls[0] += 1
            if calls[0] == self.bug_at:
                raise KeyError("a bug in the callback")
            return int(self.exchange(calls, 1.0))

        self.has_returned = False
        done = 0
        while done < self.rounds:
            LIBC.qsort((ctypes.c_int * self.size)(), self.size, 4, compare)
            done += 1
        self.has_returned = True
        return calls, 1.0


class Hut(ExternalEnv):
    """EnergyPlus through its own API, which calls back from C."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def simulate(self, seed):
        self.api = EnergyPlusAPI()
        self.state = self.api.state_manager.new_state()
        self.timesteps = 0
        self.api.runtime.callback_end_zone_timestep_after_zone_reporting(self.state, self.on_timestep)
        weather = min(engine.examples("weather").values())
        options = ["-d", self.temporary_folder(), "-w", weather, Path(__file__).parent / "hut" / "hut.idf"]
        self.exit_code = self.api.runtime.run_energyplus(self.state, list(map(str, options)))
        self.api.state_manager.delete_state(self.state)
        return [0.0], 0.0

    def on_timestep(self, state):
        exchange = self.api.exchange
        if not exchange.warmup_flag(state):
            self.timesteps += 1
            handle = exchange.get_variable_handle(state, "Zone Air Temperature", "Room")
            self.exchange([exchange.get_variable_value(state, handle)], 0.0)

    def stop_simulation(self):
        self.api.runtime.stop_simulation(self.state)


class Failing(Tank):
    """Holds a process, a port and a file, and fails once in each way. It notes all of them in `notes`."""

    WAYS = ("raise", "sys_exit", "os_exit", "segfault", "hang")

    def __init__(self, notes, fails):
        super().__init__()
        self.notes = Path(notes)
        self.fails = fails

    def simulate(self, seed):
        with (
            socket.create_server(("127.0.0.1", 0)) as server,
            (self.temporary_folder() / "output").open("w") as file,
            subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child,
        ):
            with (self.notes / "held").open("a") as held:
                print(child.pid, server.getsockname()[1], file.name, file=held)
            return super().simulate(seed)

    def advance(self):
        if not (self.fails and (self.notes / "armed").exists()):
            return
        due = [way for way in self.WAYS if not (self.notes / way).exists()]
        clock = self.notes / "clock"
        with clock.open("a") as file:
            file.write(".")
        if due and clock.stat().st_size % 110 == 0:
            (self.notes / due[0]).touch()
            getattr(self, f"fail_by_{due[0]}")()

    def fail_by_raise(self):
        raise ValueError("the solver diverged")

    def fail_by_sys_exit(self):
        sys.exit(0)

    def fail_by_os_exit(self):
        os._exit(0)

    def fail_by_segfault(self):
        ctypes.string_at(0)

    def fail_by_hang(self):
        time.sleep(1000)
