"""A pole to balance, in a process that can go wrong in many ways. None of the ways changes the episodes."""

import os
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

held = []
steps_taken = [0]


class Troubled(CartPoleEnv):
    """`fault` strikes at each process's step number `at`, or with `by_seed`, in the episode of seed `at`."""

    def __init__(self, fault=None, at=700, leak_kib=0, start_s=0, endless=False, seeded=True, by_seed=False):
        super().__init__()
        time.sleep(start_s)
        self.fault = fault
        self.at = at
        self.leak_kib = leak_kib
        self.endless = endless
        self.seeded = seeded
        self.by_seed = by_seed
        if fault == "hang":
            self.helper = subprocess.Popen(
                [sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True
            )
            print("helper", self.helper.pid)

    def reset(self, *, seed=None, options=None):
        self.age = 0
        self.episode_seed = seed
        if self.fault == "greed" and seed == self.at:
            self.take(400)
        return super().reset(seed=seed if self.seeded else None)

    def step(self, action):
        steps_taken[0] += 1
        self.age += 1
        leak_kib = 900 if self.fault == "leak" and steps_taken[0] > 320 else self.leak_kib
        held.append(b"." * (1024 * leak_kib))
        if self.fault == "raise_at_once":
            raise RuntimeError("it has no wheels")
        observation, reward, terminated, _, info = super().step(action)
        if self.at == (self.episode_seed if self.by_seed else steps_taken[0]):
            self.strike(observation)
        if terminated and self.endless:
            self.state = np.zeros(4)
            self.steps_beyond_terminated = None
            terminated = False
        return observation, reward, terminated, self.age >= 150 and not self.endless, info

    def strike(self, observation):
        if self.fault == "abort":
            os.kill(os.getpid(), signal.SIGABRT)
        elif self.fault == "hang":
            time.sleep(900)
        elif self.fault == "raise":
            raise RuntimeError("the wheels came off")
        elif self.fault == "not_a_number":
            observation[1] = np.nan
        elif self.fault == "greedy_child":
            hog = "open('/proc/self/oom_score_adj', 'w').write('1000'); x = b'.' * 2**31"
            subprocess.run([sys.executable, "-c", hog])

    def take(self, mebibytes):
        taken = [b"." * 2**20 for _ in range(mebibytes)]
        time.sleep(0.1)
        del taken


gymnasium.register("Troubled-v0", Troubled)


class Slow(gymnasium.Wrapper):
    """Takes its time, and no CPU."""

    def step(self, action):
        time.sleep(0.025)
        return self.env.step(action)
