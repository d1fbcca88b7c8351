"""The env for sim.py."""

import os
import socket

import gymnasium
import numpy as np


class Tank(gymnasium.Env):
    def __init__(self, host=None, port=None):
        self.observation_space = gymnasium.spaces.Box(-10, 10, (1,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        address = os.environ["HARNESS_SERVER"]
        if port is not None and address != f"{host}:{port:d}":
            raise ValueError(f"The variable has {address}, and the arguments have {host} and {port}.")
        host, _, port = address.rpartition(":")
        self.port = int(port)
        self.host = host
        self.stream = None
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.steps = 0
        return self.ask(f"reset {self.np_random.integers(2**31)}"), {}

    def step(self, action):
        level = self.ask(f"step {action}")
        self.steps += 1
        return level, -abs(float(level[0]) - 0.5), False, self.steps == 25, {}

    def ask(self, line):
        self.stream = self.stream or socket.create_connection((self.host, self.port)).makefile("rw")
        print(line, file=self.stream, flush=True)
        return np.array([float(self.stream.readline())], np.float32)

    def close(self):
        if self.stream:
            self.stream.close()


def greets(host, port):
    with socket.create_connection((host, port)) as connection:
        connection.sendall(b"hello 0\n")
        return connection.recv(100).decode().strip() == os.environ["GREETING"]
